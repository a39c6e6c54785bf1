"""Which files a release holds, and which of them leave the machine."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.bundle.ollama.modelfile import MODELFILE, beside_weights
from xtrain_dagster.stages.receipt.key_files import PUBLIC_KEY
from xtrain_dagster.stages.receipt.locations import is_absolute, last_name
from xtrain_dagster.stages.receipt.stages import ReleasedInputs
from xtrain_dagster.store.entry import PAGE, Entry

CARD = "README.md"
MODEL_SIGNATURE = "model.sig"
ADAPTER = "checkpoint/adapter/"
AS_PUBLISHED = "published/"
"""A file in this folder of a release takes its namesake's place in a published copy."""
RECEIPT_FILES = (CARD, MODEL_SIGNATURE, PUBLIC_KEY, RECEIPT)
"""They lie beside the weights in a published copy."""
ADDED_BY_THE_HUB = (".cache/huggingface", ".git", ".gitattributes")
PLACES = ("_path", "_file", "_dir", "_folder")


class StoredFile(NamedTuple):
    path: Path
    sha256: str


def release_files(inputs: ReleasedInputs, receipt: Entry | None = None) -> dict[str, StoredFile]:
    """By name in the release."""
    files: dict[str, StoredFile] = {}

    def take(entry: Entry, names: Iterable[str], under: str = "") -> None:
        for name in names:
            files[under + name] = StoredFile(entry.path / name, entry.manifest.files[name].sha256)

    served = inputs.served
    take(served, (name for name in served.manifest.files if name.startswith("model/")))
    for entry, folder in ((inputs.checkpoint, "checkpoint/"), (inputs.serving_bundle, "bundle/")):
        take(entry, entry.manifest.files, folder)
    for gate, entry in inputs.gates.items():
        take(entry, (name for name in entry.manifest.files if "/" not in name), f"reports/{gate}/")
    if receipt:
        take(receipt, (name for name in receipt.manifest.files if name != PAGE))
    return files


def files_in(folder: str, files: Mapping[str, str]) -> dict[str, str]:
    """The hashes of those in one folder of a release, by their names within it."""
    return {n.removeprefix(folder): sha for n, sha in files.items() if n.startswith(folder)}


def published_names(names: Iterable[str]) -> dict[str, str]:
    """For each file of a published copy, its name in the release.

    The weights lie at the top, where transformers looks. The reports quote the test set, and stay.
    """
    published, replaced = {}, {}
    for name in names:
        if name.startswith("model/"):
            published[name.removeprefix("model/")] = name
        elif name.startswith(ADAPTER):
            published[name.removeprefix("checkpoint/")] = name
        elif name.startswith(AS_PUBLISHED):
            replaced[name.removeprefix(AS_PUBLISHED)] = name
    return published | replaced | {name: name for name in RECEIPT_FILES}


def write_public_configs(files: Mapping[str, StoredFile], out: Path) -> None:
    """The weights' JSON settings, if libraries wrote this machine's paths there, without them.

    The release's own adapter keeps its base's path, to load by. A Modelfile gets its new path.
    """
    if modelfile := files.get(f"bundle/{MODELFILE}"):
        write_atomically(
            out / AS_PUBLISHED / MODELFILE, beside_weights(modelfile.path.read_bytes())
        )
    for name, file in files.items():
        if name.startswith(("model/", ADAPTER)) and name.endswith("config.json"):
            config = json.loads(file.path.read_bytes())
            if (public := _without_paths(config)) != config:
                place = name.replace(ADAPTER, f"{AS_PUBLISHED}adapter/", 1)
                write_atomically(out / place, json.dumps(public, indent=2) + "\n")


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    if isinstance(value, str) and key.endswith(PLACES) and (is_absolute(value) or "://" in value):
        return last_name(value)
    return value
