"""Hub names resolved to commits, and their files."""

from functools import partial
from pathlib import Path

from xtrain_dagster.base.errors import StageError, cause_of, service_failure
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.retrying import TRANSFER, is_transient
from xtrain_dagster.models.hub_errors import ask_hub, not_given, refusal
from xtrain_dagster.models.weights import Weights

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "original/*"]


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


def config_file(weights: Weights) -> Path:
    """Every run reads it several times, so one that has been downloaded costs no request."""
    if not weights.folder:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(weights.name, "config.json", revision=weights.commit)
        if isinstance(cached, str):
            return Path(cached)
    return local_folder(weights, with_tensors=False) / "config.json"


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
