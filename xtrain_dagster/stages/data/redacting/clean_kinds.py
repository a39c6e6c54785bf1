"""The kinds of personal data that nothing stored for a recipe holds."""

from collections.abc import Collection
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored


class AlwaysRedacted(Stored):
    kinds: tuple[str, ...]


def clean_kinds(home: Home, recipe: str) -> set[str] | None:
    try:
        return {*AlwaysRedacted.read(_path(home, recipe)).kinds}
    except (OSError, ValueError):  # Nothing is then taken to be clean.
        return None


def note_clean(home: Home, recipe: str, kinds: Collection[str]) -> None:
    AlwaysRedacted(kinds=tuple(sorted(kinds))).write(_path(home, recipe))


def note_storing(home: Home, recipe: str, redacted: Collection[str]) -> None:
    """Call it before anything is stored from which only these kinds are gone."""
    if (clean := clean_kinds(home, recipe)) and not clean <= {*redacted}:
        note_clean(home, recipe, clean & {*redacted})


def _path(home: Home, recipe: str) -> Path:
    return home.recipes / recipe / "redacted.json"
