"""What `source_rows` says of its redaction, and when it stops for it."""

from collections import Counter
from collections.abc import Sequence

from xtrain_dagster.recipe.data import Data
from xtrain_dagster.stages.data.redacting.answers import (
    check_placeholders,
    refuse_broken_answers,
    refuse_broken_labels,
)
from xtrain_dagster.stages.data.redacting.changes import replaced_in
from xtrain_dagster.stages.data.redacting.counts import kinds_of, names_notice, replaced_notice
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.sources.pinned import SourcePins


def require_whole_answers(read: Sequence[ReadFile], pins: SourcePins, data: Data) -> None:
    if pins.redaction is None:
        return
    if isinstance(data.labels, tuple):
        refuse_broken_labels(data.labels, pins.redaction)
    for source in pins.sources:
        if not source.is_feedback:  # It cannot be mended, and would stop every run.
            tables = [(each.item.name, each.table) for each in read if each.source is source]
            refuse_broken_answers(tables, source.field)


def summed_up(read: Sequence[ReadFile], pins: SourcePins) -> tuple[dict[str, int], list[str]]:
    """The count of each kind that is looked for, and notices."""
    assert pins.redaction is not None, "only then is it called"
    found = Counter[str]()
    for each in read:
        for path in (each.path, *each.later_pieces):
            found += replaced_in(path, each.table)
    counts = {kind: found[kind] for kind in kinds_of(pins.redaction)}
    notices = [replaced_notice(counts), *names_notice((f.item.name for f in read), pins.redaction)]
    if pins.generate:  # A placeholder in a reply may be one that its prompt had.
        notices[0] += " The teacher's replies are redacted too, and are not counted."
    if not pins.has_labels:
        own = [(each.item.name, each.table) for each in read if each.source.role == "own"]
        notices += check_placeholders(own)
    return counts, notices
