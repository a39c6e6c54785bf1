"""A set of weights, identified by content."""

from pathlib import Path

from xtrain_dagster.base.record import Record
from xtrain_dagster.store.entry import Entry

SHARD_BYTES = 2 * 2**30
"""Of the files that a whole model is saved in. They are hashed several at a time."""
GGUF = "model.gguf"
"""In a model's folder in place of safetensors, beside the config and tokenizer of its source."""


class Weights(Record):
    name: str
    identity: str
    folder: Path | None = None
    """A transformers folder, or a PEFT one when there is a `base`. None for a Hub model."""
    commit: str | None = None
    """For a Hub model."""
    base: "Weights | None" = None
    trust_remote_code: bool = False

    @property
    def gguf(self) -> Path | None:
        """The file, for weights that only llama.cpp runs."""
        return self.folder / GGUF if self.folder and (self.folder / GGUF).exists() else None

    @property
    def is_trained_whole(self) -> bool:
        """Whether it lies where `weights_in` finds a whole model that xtrain trained."""
        return self.base is None and self.folder is not None and self.folder.name == "model"


def weights_in(folder: Path, name: str, identity: str, base: Weights) -> Weights:
    """The weights in a folder that holds `model/`, or an `adapter/` for `base`."""
    is_adapter = not (folder / "model").is_dir()
    return Weights(
        name=name,
        identity=identity,
        folder=folder / ("adapter" if is_adapter else "model"),
        base=base if is_adapter else None,
        trust_remote_code=base.trust_remote_code,
    )


def entry_weights(entry: Entry, base: Weights) -> Weights:
    """The weights of a `checkpoint`, `merged_weights` or `quantized_weights` entry."""
    return weights_in(entry.path, entry.manifest.kind, entry.identity, base)


MERGED_TYPE = "the merged weights' type"
"""The pin that tells apart one checkpoint's merges, which all have its identity."""


def keyed_dtype(dtype: str) -> str:
    """A type as it enters a key. In 16 bits, how weights are rounded to it decides the result."""
    return dtype if dtype == "float32" else f"{dtype}, rounded without bias"
