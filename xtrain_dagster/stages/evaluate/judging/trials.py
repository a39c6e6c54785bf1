"""What a judge is asked before it may gate by a suite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.evaluate.judging.people import PersonsVerdict
from xtrain_dagster.stages.evaluate.judging.planted import (
    TAUGHT,
    Planted,
    sample_of,
    with_references,
    without_references,
)
from xtrain_dagster.stages.evaluate.judging.prompt import Attempt
from xtrain_dagster.stages.evaluate.own_rows import OwnRows

MOST_ROWS_READ = 20_000


@dataclass(frozen=True)
class Trial:
    suite: str
    rubric: str | None
    planted: Sequence[Planted] = ()
    verdicts: Sequence[PersonsVerdict] = ()

    @property
    def is_measurable(self) -> bool:
        return bool(self.verdicts) or any(each.is_right for each in self.planted)

    @property
    def attempts(self) -> list[Attempt]:
        planted = [attempt for each in self.planted for attempt in each.attempts]
        return [*planted, *(each.attempt for each in self.verdicts)]


def trial_on(
    suite: str,
    rubric: str | None,
    items: Sequence[Item],
    verdicts: Sequence[PersonsVerdict],
    rows: OwnRows | None,
) -> Trial:
    """The judge is measured as it will be used: with a reference, without one, or both ways."""
    verdicts = [each for each in verdicts if each.suite in (None, suite)]
    answered = sample_of(item for item in items if item.label)
    bare = sample_of(item for item in items if not item.label)
    planted = with_references(answered, rubric) if answered else []
    if not bare:
        return Trial(suite, rubric, planted, verdicts)
    if rows and not answered and not verdicts:
        planted += without_references(bare, sample_of(_answered_rows(rows)), TAUGHT)
    else:
        planted += without_references(bare, answered)
    if not answered:
        verdicts = [replace(v, attempt=replace(v.attempt, references=())) for v in verdicts]
    return Trial(suite, rubric, planted, verdicts)


def _answered_rows(own: OwnRows) -> Iterator[Item]:
    """Not those of `data.mix`, for which the suite's rubric was not written."""
    rows = (row for group in own.groups("train") for row in rows_in(group))
    for row in islice(rows, MOST_ROWS_READ):
        yield from (item for item in turn_items("", row) if item.reply and item.label)
