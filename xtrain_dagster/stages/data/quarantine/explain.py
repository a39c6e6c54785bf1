"""Why a row is set aside, for `xtrain data why`."""

from typing import Any

from xtrain_dagster.base.home import Home
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED, LeftOut, read_entries
from xtrain_dagster.stages.data.quarantine.wording import way_out
from xtrain_dagster.store.entry import Entry


def explained(
    fate: dict[str, Any], home: Home, recipe: str, source_rows: Entry | None, name: str, line: int
) -> dict[str, Any]:
    """The fate of the row at this line of this file, with the reason if it is set aside."""
    if fate.get("reason") != QUARANTINED or source_rows is None:
        return fate
    entries = read_entries(home, recipe)
    listed: Any = source_rows.metrics.get("quarantined", ())
    for each in map(LeftOut.model_validate, listed):
        is_here = each.file == name and any(first <= line <= last for first, last in each.spans)
        if is_here and (entry := entries.get(each.entry)):
            detail = f"since {entry.since:%Y-%m-%d}. {entry.text} {way_out(entry.cause, recipe)}"
            return fate | {"detail": detail}
    return fate
