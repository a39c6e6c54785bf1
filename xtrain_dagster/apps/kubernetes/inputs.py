"""The files on this machine that recipes name, which a cluster needs on its volume."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.inputs import FUNCTIONS, INPUT_PATHS, texts_in
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe

DATA = PurePosixPath("/data")
"""The pods' working directory, against which a recipe's relative paths resolve."""


class Upload(Record):
    folder: Path
    name: str
    """Relative to `folder` here, and to /data there."""


def find_uploads(files: Sequence[RecipeFile]) -> tuple[list[Upload], list[str]]:
    """What to copy, and a notice for each path that no copy can make right."""
    uploads: dict[str, Upload] = {}
    notices = []
    for file in files:
        if file.recipe.data.reads_feedback:
            notices.append(
                f"{file.name} reads the feedback in the cluster's XTRAIN_HOME. What this machine "
                "has under traffic/ is not copied."
            )
        for field, given in _named(file.recipe):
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


def _named(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each field that may be a path. A Hub name is one that matches nothing."""
    yield from texts_in(recipe, INPUT_PATHS)
    for field, text in texts_in(recipe, FUNCTIONS):
        if module := re.fullmatch(r"(\w+)[\w.]*:\w+", text):
            yield field, module[1]
            yield field, f"{module[1]}.py"


def _matches(name: str, file: RecipeFile) -> list[Upload]:
    for folder in (file.path.parent, Path.cwd()):
        exists = os.path.exists(folder / name)
        if found := [name] if exists else glob.glob(name, root_dir=folder, recursive=True):
            return [Upload(folder=folder, name=each) for each in sorted(found)]
    return []
