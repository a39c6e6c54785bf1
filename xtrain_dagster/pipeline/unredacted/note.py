"""What a run says of results from before `data.redact`, and of the recipe's own texts."""

from contextlib import suppress

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.last_used import BEGUN, USED
from xtrain_dagster.core.redacted_recipe import replaced_in_recipe
from xtrain_dagster.stages.data.redacting.clean_kinds import clean_kinds, note_clean, note_storing
from xtrain_dagster.stages.data.redacting.counts import CHANGES, kinds_of, replaced_notice


def note_redaction(invocation: Invocation) -> list[str]:
    """Call it before anything is built. Gives notices."""
    own = [
        f"{replaced_notice(counts, field)} Models read the placeholder. To keep the value, leave "
        "its kind out of data.redact.kinds."
        for field, counts in replaced_in_recipe(invocation.file.recipe).items()
    ]
    return [*own, *_earlier_results(invocation)]


def _earlier_results(invocation: Invocation) -> list[str]:
    home, recipe = invocation.home, invocation.file.name
    kinds, clean = kinds_of(invocation.redaction), clean_kinds(home, recipe)
    if kinds and clean is None and not _has_results(home, recipe):
        note_clean(home, recipe, kinds)
        return []
    note_storing(home, recipe, kinds)
    if not (left := [kind for kind in kinds if kind not in (clean or ())]):
        return []
    return [
        f"Results from before data.redact may still hold personal data ({', '.join(left)}): in the "
        "store, earlier releases, captures, feedback and Dagster's history. Once a redacted "
        "release is live, remove it with: xtrain gc --purge-unredacted"
    ]


def is_clean(invocation: Invocation) -> bool:
    clean = clean_kinds(invocation.home, invocation.file.name) or set()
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
