"""Hub names resolved to commits, and their files."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from xtrain_dagster.base.errors import StageError, UsageError, cause_of, service_failure
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.retrying import TRANSFER, is_transient
from xtrain_dagster.models.hub_errors import ask_hub, not_given, refusal
from xtrain_dagster.models.weights import Weights

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
NO_GGUF = (
    "GGUF is a format for serving, which cannot be trained. Name the model that it was made from, "
    "which has a config.json and .safetensors files."
)
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
PICKLED = ["pytorch_model*.bin", "adapter_model.bin"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "original/*"]


def resolve_commit(name: str, revision: str | None, field: str, memory: Path) -> str:
    """The commit now; or, when the Hub cannot be reached, the one it was last seen at."""
    last_seen = None
    note = memory / hash_value([name, revision])
    try:
        downloaded = _cached_config(name, revision)
        last_seen = downloaded.parent.name if downloaded else None
        if last_seen and last_seen == revision:
            return last_seen
        if commit := _commit_now(name, revision, field):
            write_atomically(note, commit)
            return commit
        fault: Exception = ValueError("its answer names no commit")
    except UsageError:
        raise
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
    return small_files(weights) / CONFIG


def small_files(weights: Weights) -> Path:
    """Every run reads them several times, so those that have been downloaded cost no request."""
    if not weights.folder and (cached := _cached_config(weights.name, weights.commit)):
        return cached.parent
    return local_folder(weights, with_tensors=False)


def local_folder(weights: Weights, *, with_tensors: bool = True) -> Path:
    """The folder of these weights, downloaded if need be."""
    if weights.folder:
        return weights.folder
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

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
            with disable_progress_bars():  # Many checks ask, and mostly find them downloaded.
                return download()
        folder = download("*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else download(*PICKLED)
    except Exception as error:
        if not isinstance(error, OSError) and not is_transient(error):
            raise
        what = f"Could not download {weights.name}: {cause_of(error)}."
        raise service_failure(error, what, lasting=StageError) from None


def _cached_config(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in (CONFIG, ADAPTER_CONFIG):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
    return None


def _commit_now(name: str, revision: str | None, field: str) -> str | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    for file in (CONFIG, ADAPTER_CONFIG):
        url = hf_hub_url(name, file, revision=revision)
        with suppress(errors.RemoteEntryNotFoundError):
            return ask_hub(partial(get_hf_file_metadata, url, timeout=10), url).commit_hash
    if "gguf" in name.lower():
        raise UsageError(f"{field}: {name} has no {CONFIG}. {NO_GGUF}")
    raise UsageError(
        f"{field}: {name} is neither a folder nor a model on the Hugging Face Hub with a {CONFIG} "
        f"or an {ADAPTER_CONFIG}. Check the spelling; a private one needs HF_TOKEN."
    )
