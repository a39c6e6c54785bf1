"""The manual's table of capabilities. Run with a page's path, it rewrites the table there."""

import re
import sys
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.markdown import table
from xtrain_dagster.stages.train.backends.capabilities import LIMITS, UNAPPLIED
from xtrain_dagster.stages.train.backends.trainers.table import BACKENDS

BETWEEN_MARKERS = re.compile(r"(?<=<!-- capabilities -->\n).*?(?=<!-- end -->)", re.DOTALL)


def markdown() -> str:
    rows = []
    for limit in LIMITS:
        cells = [str(limit.taken.get(backend, "any")) for backend in BACKENDS]
        if limit.case:
            cells = ["" if cell == "any" else cell for cell in cells]
        rows.append([_subject(limit.subject, limit.case), *cells])
    for each in UNAPPLIED:
        cells = ["not applied" if backend in each.backends else "" for backend in BACKENDS]
        rows.append([_subject(each.field, each.case), *cells])
    return table(["", *BACKENDS], rows, as_text=str) + "\n"


def _subject(name: str, case: tuple[str, JsonValue] | None = None) -> str:
    where = f", where {_subject(case[0])} is {case[1]}" if case else ""
    return (name if " " in name else f"`{name}`") + where


if __name__ == "__main__":
    path = Path(sys.argv[1])
    page = BETWEEN_MARKERS.sub(lambda _: markdown(), path.read_text(encoding="utf-8"))
    path.write_text(page, encoding="utf-8")
