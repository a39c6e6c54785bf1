"""A task's score by label and by column, and when one part of it has collapsed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.paired import compare
from xtrain_dagster.stages.evaluate.report import Collapse, Confusion, Slice
from xtrain_dagster.stages.evaluate.scores import TaskScores

LABEL = "label"
MARGINS = 4
"""A slice is smaller than its task, so it may move this many times as far."""
CONFUSIONS_SHOWN = 10


def groups_of(task: Task, items: Sequence[Item]) -> dict[tuple[str, str], list[int]]:
    """The positions of the items, by column and value."""
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for n, item in enumerate(items):
        own = set(item.slices.items())
        if task.labelled and item.label:
            own.add((LABEL, item.label))
        for group in own:
            groups[group].append(n)
    return dict(sorted(groups.items()))


def slices_of(task: Task, items: Sequence[Item], own: TaskScores) -> Iterator[Slice]:
    for (column, value), members in groups_of(task, items).items():
        if (score := own.only(members).score(task)) is not None:
            yield Slice(column=column, value=value, items=len(members), score=score)


def collapses(
    task: Task,
    items: Sequence[Item],
    own: TaskScores,
    theirs: TaskScores,
    margin: float,
    alpha: float,
) -> Iterator[Collapse]:
    parts = {
        group: (own.only(members), theirs.only(members))
        for group, members in groups_of(task, items).items()
    }
    return collapsed_parts(task, parts, margin, alpha)


def collapsed_parts(
    task: Task,
    parts: Mapping[tuple[str, str], tuple[TaskScores, TaskScores]],
    margin: float,
    alpha: float,
) -> Iterator[Collapse]:
    """Each slice that has collapsed. `parts` has the new scores and the old.

    That is a fall of more than `MARGINS` margins which is clear, or else takes most of the right
    answers. Among more slices chance finds more to take, so more items must be lost.
    """
    fewest = max(3, 1 + math.ceil(math.log(max(1, len(parts)), 4)))
    for (column, value), (new, old) in parts.items():
        after, before = new.score(task), old.score(task)
        if after is None or before is None or new.values == old.values:
            continue
        found = compare(task, new, old, alpha)
        halved = (
            task.unit == "points" and after < before / 2 and found.lost - found.gained >= fewest
        )
        if found.delta < MARGINS * margin and (halved or found.p_drop < alpha / len(parts)):
            yield Collapse(
                column=column, value=value, items=len(new.values), score=after, before=before
            )


def confusions_of(task: Task, items: Sequence[Item], own: TaskScores) -> Iterator[Confusion]:
    if not task.labelled or not own.answers:
        return
    wrong = Counter(
        (item.label, answer.strip()[:200])
        for item, answer, mark in zip(items, own.answers, own.values, strict=True)
        if item.label and not mark
    )
    for (label, answer), count in wrong.most_common(CONFUSIONS_SHOWN):
        yield Confusion(label=label, answer=answer, items=count)
