"""Asking the Hub: names resolved to commits, their files, and why it did not give one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from xtrain_dagster.base.errors import StageError, UsageError, cause_of, service_failure
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.retrying import (
    LOOKUP,
    TRANSFER,
    Backoff,
    is_busy,
    is_transient,
    wait_asked,
)
from xtrain_dagster.models.weights import Weights

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "original/*"]

T = TypeVar("T")


def resolve_commit(name: str, revision: str | None, field: str, memory: Path) -> str:
    """The commit now; or, when the Hub cannot be reached, the one it was last seen at."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    last_seen = None
    note = memory / hash_value([name, revision])
    try:
        downloaded = try_to_load_from_cache(name, "config.json", revision=revision)
        last_seen = Path(downloaded).parent.name if isinstance(downloaded, str) else None
        if last_seen and last_seen == revision:
            return last_seen
        url = hf_hub_url(name, "config.json", revision=revision)
        if commit := ask_hub(lambda: get_hf_file_metadata(url, timeout=10), url).commit_hash:
            write_atomically(note, commit)
            return commit
        fault: Exception = ValueError("its answer names no commit")
    except Exception as error:  # Transport errors share no base class with the Hub's own.
        if refused := refusal(error, field, "model", name, revision):
            raise refused from None
        fault = error
    if note.exists():
        return note.read_text(encoding="utf-8")
    if last_seen:
        return last_seen
    raise not_given(
        fault,
        f"{field}: unknown model {name}. It is not a folder, has not been downloaded, and the Hub "
        f"did not give it ({cause_of(fault)}). Check the spelling and the network.",
    )


def local_folder(weights: Weights, *, with_tensors: bool = True) -> Path:
    """The folder of these weights, downloaded if need be."""
    if weights.folder:
        return weights.folder
    from huggingface_hub import constants, snapshot_download

    def download(*patterns: str) -> Path:
        request = partial(
            snapshot_download,
            weights.name,
            revision=weights.commit,
            allow_patterns=[*SMALL_FILES, *patterns],
            ignore_patterns=OTHER_RUNTIMES,
        )
        return Path(ask_hub(request, f"{constants.ENDPOINT}/{weights.name}", TRANSFER))

    try:
        if not with_tensors:
            return download()
        folder = download("*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else download("pytorch_model*.bin")
    except Exception as error:
        if not isinstance(error, OSError) and not is_transient(error):
            raise
        what = f"Could not download {weights.name}: {cause_of(error)}."
        raise service_failure(error, what, lasting=StageError) from None


def ask_hub(request: Callable[[], T], service: str, backoff: Backoff = LOOKUP) -> T:
    """Only a busy Hub is asked again: with no network, what was last seen serves at once."""
    return replace(backoff, when=is_busy).call(request, service)


class NotGivenError(UsageError):
    """With no answer, a mistyped folder and a Hub that is out of reach look the same."""


def not_given(error: Exception, message: str) -> NotGivenError:
    failure = NotGivenError(message)
    failure.transient, failure.retry_after = is_transient(error), wait_asked(error)
    return failure


def refusal(
    error: Exception, field: str, what: str, name: str, revision: str | None
) -> UsageError | None:
    """None if the Hub did not refuse, and was out of reach."""
    from huggingface_hub import errors

    unknown = f"{name} is neither a folder nor a {what} on the Hugging Face Hub. Check the spelling"
    # In this order, because a gated repository's error is also one of a missing repository.
    messages = {
        errors.HFValidationError: f"{unknown}.",
        errors.GatedRepoError: f"{name} is gated. Accept its terms and set HF_TOKEN.",
        errors.RevisionNotFoundError: f"{name} has no revision {revision}.",
        errors.RepositoryNotFoundError: f"{unknown}; a private one needs HF_TOKEN.",
        errors.EntryNotFoundError: f"{unknown}; a private one needs HF_TOKEN.",
    }
    message = next((text for kind, text in messages.items() if isinstance(error, kind)), None)
    return UsageError(f"{field}: {message}") if message else None
