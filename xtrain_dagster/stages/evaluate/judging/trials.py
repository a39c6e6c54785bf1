"""What a judge is asked before it may gate by a suite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.evaluate.judging.people import PersonsVerdict
from xtrain_dagster.stages.evaluate.judging.planted import (
    FEWEST_OF_A_KIND,
    Planted,
    sample_of,
    with_references,
    without_references,
)
from xtrain_dagster.stages.evaluate.judging.prompt import Attempt

MOST_ROWS_READ = 20_000


@dataclass(frozen=True)
class Trial:
    suite: str
    rubric: str | None
    planted: Sequence[Planted] = ()
    verdicts: Sequence[PersonsVerdict] = ()

    @property
    def attempts(self) -> list[Attempt]:
        planted = [attempt for each in self.planted for attempt in each.attempts]
        return [*planted, *(each.attempt for each in self.verdicts)]


def trial_on(
    suite: str,
    rubric: str | None,
    items: Sequence[Item],
    verdicts: Sequence[PersonsVerdict],
    shards: Path | None,
) -> Trial:
    """The judge is measured as it will be used: with a reference, without one, or both ways."""
    answered = sample_of(item for item in items if item.label)
    bare = sample_of(item for item in items if not item.label)
    planted = with_references(answered, rubric) if answered else []
    if not bare:
        return Trial(suite, rubric, planted, verdicts)
    known = answered
    if not known and not verdicts and shards:
        known = sample_of(_answered_rows(shards))
    planted += without_references([*known, *bare][: max(len(known), FEWEST_OF_A_KIND)])
    if not answered:
        verdicts = [replace(v, attempt=replace(v.attempt, references=())) for v in verdicts]
    return Trial(suite, rubric, planted, verdicts)


def _answered_rows(shards: Path) -> Iterator[Item]:
    for row in islice(read_split(shards, "train"), MOST_ROWS_READ):
        yield from (item for item in turn_items("", row) if item.reply and item.label)
