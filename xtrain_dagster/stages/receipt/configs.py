"""The weights' JSON settings, without the paths of this machine that libraries write there."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.stages.receipt.contents import ADAPTER, AS_PUBLISHED, StoredFile
from xtrain_dagster.stages.receipt.locations import is_absolute, last_name

PLACES = ("_path", "_file", "_dir", "_folder")


def write_public_configs(files: Mapping[str, StoredFile], out: Path) -> None:
    """Only those that change. The release's own adapter keeps its base's path, to load by."""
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
