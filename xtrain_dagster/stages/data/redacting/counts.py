"""How the values that were replaced are told: in notices, on pages and on the card."""

from collections.abc import Iterable, Mapping

from xtrain_dagster.base import markdown
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS, Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.store.entry import HasMetrics

CHANGES = "redacted.parquet"
"""Beside a file's parsed rows, if they are redacted. It has the counts."""


def kinds_of(redaction: Redaction | None) -> list[str]:
    if redaction is None:
        return []
    return [
        kind
        for kind in PLACEHOLDERS
        if kind in redaction.kinds or (kind == "name" and redaction.names)
    ]


def counts_text(counts: Mapping[str, int]) -> str:
    each = [f"{counts[kind]:,} {PLACEHOLDERS[kind]}" for kind in PLACEHOLDERS if counts.get(kind)]
    total = sum(counts.values())
    return f"{total:,} value{'' if total == 1 else 's'} ({', '.join(each)})" if each else "no value"


def replaced_notice(counts: Mapping[str, int], where: str = "the rows that were read") -> str:
    return f"data.redact replaced {counts_text(counts)} in {where}."


def replaced_notices(source_rows: HasMetrics) -> list[str]:
    replaced = SourceMetrics.of(source_rows).replaced
    return [] if replaced is None else [replaced_notice(replaced)]


def counts_table(counts: Mapping[str, int]) -> str:
    rows = [(kind, PLACEHOLDERS[kind], f"{count:,}") for kind, count in counts.items()]
    return markdown.table(("Personal data", "Replaced with", "Values"), rows)


def names_notice(files: Iterable[str], redaction: Redaction) -> list[str]:
    """A row is traced by its file's name, so that cannot be replaced."""
    redactor = Redactor.of_kinds(redaction.kinds)
    if not (count := sum(redactor.text(name) != name for name in files)):
        return []
    return [
        f"The names of {count:,} files look like personal data. data.redact leaves a file's name "
        "as it is, and the receipt lists it. Rename them."
    ]
