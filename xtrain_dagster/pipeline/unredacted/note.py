"""The kinds of personal data that none of a recipe's results holds, and the notice of the rest."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.last_used import BEGUN, USED
from xtrain_dagster.stages.data.redacting.counts import CHANGES, kinds_of


class AlwaysRedacted(Stored):
    kinds: tuple[str, ...]


def note_redaction(invocation: Invocation) -> list[str]:
    """Call it before anything is built. Gives a notice if earlier results have more in them."""
    home, recipe = invocation.home, invocation.file.name
    kinds, clean = kinds_of(invocation.redaction), _read(home, recipe)
    if kinds and clean is None and not _has_results(home, recipe):
        note_clean(home, recipe, kinds)
        return []
    if clean and not clean <= {*kinds}:
        note_clean(home, recipe, clean & {*kinds})
    if not (left := [kind for kind in kinds if kind not in (clean or ())]):
        return []
    return [
        f"Results from before data.redact may still hold personal data ({', '.join(left)}): in the "
        "store, earlier releases, captures, feedback and Dagster's history. Once a redacted "
        "release is live, remove it with: xtrain gc --purge-unredacted"
    ]


def note_clean(home: Home, recipe: str, kinds: Collection[str]) -> None:
    AlwaysRedacted(kinds=tuple(sorted(kinds))).write(_path(home, recipe))


def is_clean(invocation: Invocation) -> bool:
    clean = _read(invocation.home, invocation.file.name) or set()
    return clean >= {*kinds_of(invocation.redaction)}


def _has_results(home: Home, recipe: str) -> bool:
    notes = (path for end in (USED, BEGUN) for path in (home.recipes / recipe).glob(f"*{end}"))
    return any(notes) or any((home.releases / recipe).glob("[0-9]*")) or _has_previews(home)


def _has_previews(home: Home) -> bool:
    """Unredacted rows that a command parsed outside a run. No result links to their file."""
    for path in home.store.glob("cache/parsed/*/*.arrow"):
        with suppress(FileNotFoundError):
            if path.stat().st_nlink == 1 and not path.with_name(CHANGES).exists():
                return True
    return False


def _read(home: Home, recipe: str) -> set[str] | None:
    try:
        return {*AlwaysRedacted.read(_path(home, recipe)).kinds}
    except (OSError, ValueError):  # Nothing is then taken to be clean.
        return None


def _path(home: Home, recipe: str) -> Path:
    return home.recipes / recipe / "redacted.json"
