"""Where a new recipe goes, and writing it there."""

import re
from pathlib import Path
from unicodedata import combining, normalize

from xtrain_dagster.apps.init.draft import HUB, RecipeDraft
from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.recipe.catalog import ADHOC, STUDIES, name_of, recipe_paths
from xtrain_dagster.recipe.json_schema import SCHEMA_FILE, schema_text
from xtrain_dagster.stages.data.sources.urls import bare

GENERIC_NAMES = {"", "config", "data", "dataset", "rows", "train", "training"}


def name_from(source: str) -> str:
    """The file's stem or, if that is only `train` or the like, the name of its folder."""
    parts = Path(bare(source).removeprefix(HUB)).expanduser().absolute().parts
    for stem in (part.partition(".")[0] for part in reversed(parts)):
        unaccented = "".join(c for c in normalize("NFKD", stem) if not combining(c))
        name = re.sub(r"[^A-Za-z0-9_]+", "-", unaccented).strip("-")
        if not name and re.search(r"\w", stem):
            raise UsageError(f"{stem}: a recipe's name takes Latin letters. Give one with --name.")
        if name.lower() not in GENERIC_NAMES:
            return name
    return "model"


def place_for(name: str, folder: Path, *, replace: bool) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}", name):
        raise UsageError(f"--name {name}: use letters, digits, - and _.")
    if name_of(path := folder / f"{name}.yaml") in (ADHOC, STUDIES):
        raise UsageError(f"The name {name} is reserved. Choose another with --name.")
    for twin in recipe_paths(folder):
        if twin != path and name_of(twin) == name_of(path):
            raise UsageError(f"{twin} already has this name. Choose another with --name.")
    if path.exists() and not replace:
        raise UsageError(f"{path} exists. Choose another --name, or replace it with --force.")
    return path


def save(draft: RecipeDraft, path: Path) -> None:
    try:
        write_atomically(path.with_name(SCHEMA_FILE), schema_text())
        write_atomically(path, draft.recipe)  # Last, since `xtrain up` loads it at once.
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UsageError(
            f"Cannot write to {path.parent}: {error.strerror}. Set XTRAIN_RECIPES to a folder "
            "that you can write."
        ) from None
