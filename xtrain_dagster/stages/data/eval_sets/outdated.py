"""A teacher's items in a release's test that people have corrected, or whose passage is gone.

A bad export looks the same, and would take away the very items that show it. So only a minority
may go, and the candidate must hold up on the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.authors import FEWEST_OF_PEOPLE
from xtrain_dagster.stages.data.dedupe.exact import drop_superseded
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.split import LEAST_A_LABEL
from xtrain_dagster.stages.data.wording import fingerprint

MOST_GONE, MOST_OF_A_LABEL = 1 / 2, 2 / 3


class Revisions:
    """What today's data says of the rows that a teacher wrote earlier."""

    def __init__(self, table: RowTable) -> None:
        self.passages = set(table.table["made_from"].drop_null().to_pylist())
        """Also those for which the teacher wrote nothing today: that lets no item go."""
        own = table.read_from(role="own")
        drop_superseded(table, own)
        rows = table.living(np.concatenate([own, table.read_from(role="validation")]))
        still_written = table.origins[rows[table.is_written[rows]]]
        rows = rows[~np.isin(table.origins[rows], still_written)]
        self.answers: defaultdict[int, set[int]] = defaultdict(set)
        """People's, by the prompt's origin."""
        answers = table.numbers("answer")[rows].tolist()
        for origin, answer in zip(table.origins[rows].tolist(), answers, strict=True):
            self.answers[origin].add(answer)

    def corrects(self, origin: int, answer: int) -> bool:
        return origin in self.answers and answer not in self.answers[origin]

    def outdates(self, item: Item) -> bool:
        is_corrected = self.corrects(item.origin, fingerprint(item.label))
        return bool(item.teacher) and (is_corrected or self.lacks(item.made_from))

    def lacks(self, passage: str | None) -> bool:
        return passage is not None and passage not in self.passages

    def vouches_for(self, item: Item) -> bool:
        """Whether a person gave its answer, then or now."""
        return not item.teacher or fingerprint(item.label) in self.answers.get(item.origin, ())


def has_written_items(accepted: Accepted) -> bool:
    return any(item.teacher for test in accepted.tests for item in test.items)


def without_outdated(
    accepted: Accepted, release: str, trained: pa.Table, today: Revisions
) -> tuple[Accepted, list[str]]:
    """With notices. `trained` are the release's rows, as in `trained_rows.parquet`."""
    tasks: defaultdict[str, list[Item]] = defaultdict(list)
    for test in accepted.tests:
        tasks[test.task.name] += test.items
    trained = trained.filter(pc.field("file").is_valid())
    gone, notices = set[tuple[str, str]](), []
    for name, items in tasks.items():
        outdated = [item for item in items if today.outdates(item)]
        said = (
            f"{name}: {len(outdated):,} of the {len(items):,} items that {release} was accepted on "
            "are the teacher's, and have a person's answer now or have lost their passage."
        )
        if doubt := _doubt(outdated, len(items), trained, today):
            notices.append(
                f"{said} They still count, because a bad export would look the same: {doubt}. "
                "If the data is right, let them go with --accept-test."
            )
            continue
        if outdated:
            notices.append(f"{said} They count no more.")
        rest = [item for item in items if not today.outdates(item)]
        if spare := _spare(rest, today):
            notices.append(
                f"{name}: people have answered enough of the items that {release} was accepted on, "
                f"so the {len(spare):,} that have only the teacher's answer count no more."
            )
        gone.update((name, item.text) for item in (*outdated, *spare))
    return _keeping(accepted, lambda name, item: (name, item.text) not in gone), notices


def following(champion: Accepted, live: Accepted) -> Accepted:
    """The live release took over the champion's items, so a teacher's that it lacks was let go."""
    kept = {item.text for test in live.tests for item in test.items if item.teacher}
    return _keeping(champion, lambda _, item: item.text in kept)


def _keeping(accepted: Accepted, stays: Callable[[str, Item], bool]) -> Accepted:
    """People's items always stay."""
    tests = []
    for test in accepted.tests:
        items = [item for item in test.items if not item.teacher or stays(test.task.name, item)]
        tests.append(test if len(items) == len(test.items) else test.with_items(items))
    return accepted.model_copy(update={"tests": tuple(tests)})


def _replaced_answers(trained: pa.Table, today: Revisions) -> set[int]:
    """The labels that people have taken from most rows. A test has too few of each to tell."""
    origins, answers = (trained[name].to_pylist() for name in ("origin", "answer"))
    pairs = zip(origins, answers, strict=True)
    taken = Counter(answer for origin, answer in pairs if today.corrects(origin, answer))
    had = Counter(answers)
    return {
        answer
        for answer, count in taken.items()
        if count >= LEAST_A_LABEL and count > MOST_OF_A_LABEL * had[answer]
    }


def _are_most_passages_gone(trained: pa.Table, today: Revisions) -> bool:
    if "document" not in trained.column_names:  # It is from before there were teachers.
        return True
    passages = trained["made_from"].filter(trained["document"].is_valid()).to_pylist()
    return sum(map(today.lacks, passages)) > MOST_GONE * len(passages)


def _doubt(outdated: Sequence[Item], of: int, trained: pa.Table, today: Revisions) -> str | None:
    if not outdated:
        return None
    if len(outdated) == of:
        return "no item would be left"
    # By chance, one document of many may have given most of a small test.
    if not _are_most_passages_gone(trained, today):
        outdated = [item for item in outdated if not today.lacks(item.made_from)]
    if len(outdated) > MOST_GONE * of:
        return "they are most of the test"
    replaced = _replaced_answers(trained, today)
    for item in outdated:
        if fingerprint(item.label) in replaced:
            return f"most rows of {item.label[:60]!r} have another answer now"
    return None


def _spare(items: Sequence[Item], today: Revisions) -> list[Item]:
    """Beside enough of people's answers, the teacher's would only hold a model to its mistakes."""
    vouched = Counter(item.label for item in items if today.vouches_for(item))
    if vouched.total() < FEWEST_OF_PEOPLE:
        return []
    had = Counter(item.label for item in items)
    return [
        item
        for item in items
        if not today.vouches_for(item)
        and vouched[item.label] >= min(LEAST_A_LABEL, had[item.label] - 1)
    ]
