"""The files on this machine that recipes name, which a cluster needs on its volume."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.load import RecipeFile

DATA = PurePosixPath("/data")
"""The pods' working directory, against which a recipe's relative paths resolve."""

SECTIONS = {"model", "data", "train", "eval"}
PLACES = {"path", "eval_path", "exclude", "include_path", "hf_id", "baseline"}
MODELS = {"model.name", "data.dedupe.semdedup.model"}
FUNCTIONS = {"transform", "metric", "name"}


class Upload(Record):
    folder: Path
    name: str
    """Relative to `folder` here, and to /data there."""


def find_uploads(files: Sequence[RecipeFile]) -> tuple[list[Upload], list[str]]:
    """What to copy, and a notice for each path that no copy can make right."""
    uploads: dict[str, Upload] = {}
    notices = []
    for file in files:
        for field, given in _named(file.recipe.model_dump(mode="json", include=SECTIONS), ""):
            name = os.path.normpath(given)
            if "://" in given or PurePosixPath(name).is_relative_to(DATA):
                continue
            if os.path.isabs(name) or name.split("/")[0] in (".", "..", "~"):
                notices.append(
                    f"{file.name}: {field} is {given}, which the pods will not have. Give a path "
                    f"below the recipe's folder, or one under {DATA}."
                )
                continue
            for upload in _matches(name, file):
                other = uploads.setdefault(upload.name, upload)
                if not (other.folder / other.name).samefile(upload.folder / upload.name):
                    raise UsageError(
                        f"{file.path}: {field}: {upload.folder / upload.name} and "
                        f"{other.folder / other.name} would both be {DATA / upload.name} on the "
                        "cluster. Rename one."
                    )
    return [*uploads.values()], notices


def _named(value: object, field: str) -> Iterator[tuple[str, str]]:
    """Each field that may be a path. A Hub name is one that matches nothing."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _named(each, f"{field}.{key}".lstrip("."))
    elif isinstance(value, list):
        for each in value:
            yield from _named(each, field)
    elif isinstance(value, str) and value:
        key = field.rpartition(".")[2]
        if key in PLACES or field in MODELS:
            yield field, value
        elif key in FUNCTIONS and (module := re.fullmatch(r"(\w+)[\w.]*:\w+", value)):
            yield from ((field, module[1]), (field, f"{module[1]}.py"))


def _matches(name: str, file: RecipeFile) -> list[Upload]:
    for folder in (file.path.parent, Path.cwd()):
        exists = os.path.exists(folder / name)
        if found := [name] if exists else glob.glob(name, root_dir=folder, recursive=True):
            return [Upload(folder=folder, name=each) for each in sorted(found)]
    return []
