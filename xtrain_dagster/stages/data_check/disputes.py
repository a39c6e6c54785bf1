"""New rows that the live model disputes far more often than the items it was accepted on."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.stats import fisher_exact

from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task

LEVEL = 0.01
FEWEST_ROWS = 3
MORE_THAN_USUAL, MOST_OF_A_LABEL = 0.25, 0.5
UNLIKELY = 0.1
"""A model that gives the row's label more than this is unsure, and does not dispute it."""
EXPECTED_ROWS = 5

Score = Callable[[TestSet], TaskScores]


@dataclass(frozen=True)
class Opinion:
    item: Item
    disputed: bool
    answer: str | None = None
    """The model's own label."""


@dataclass(frozen=True)
class Suspicion:
    file: str
    text: str
    rows: Sequence[Opinion]


def on_labels(items: Sequence[Item], score: Score) -> list[Opinion]:
    marks = score(_test("exact_match", items))
    wrong = [item for item, mark in zip(items, marks.values, strict=True) if not mark]
    losses = dict(
        zip(map(id, wrong), score(_test("loss", wrong)).values if wrong else (), strict=True)
    )
    return [
        Opinion(item, losses.get(id(item), 0) > -math.log(UNLIKELY), answer.strip())
        for item, answer in zip(items, marks.answers, strict=True)
    ]


def on_free_text(items: Sequence[Item], score: Score) -> list[Opinion]:
    """An answer is disputed if it is no likelier after its own question than after another.

    Its loss alone would not do: a harder subject raises that too.
    """
    pairs = []
    for n, item in enumerate(items):
        others = (items[(n + step) % len(items)] for step in range(1, len(items)))
        if other := next((each for each in others if each.reference != item.reference), None):
            pairs.append((item, item.model_copy(update={"messages": other.messages})))
    if not pairs:
        return []
    own, moved = (score(_test("loss", side)).values for side in zip(*pairs, strict=True))
    return [Opinion(pair[0], a >= b) for pair, a, b in zip(pairs, own, moved, strict=True)]


def suspicions(
    new: Mapping[str, Sequence[Opinion]], usual: Sequence[Opinion], name: str
) -> Iterator[Suspicion]:
    """By file, and within a file by label. `name` is the live release's."""
    if len(new) > 1:  # Each of many small files may say too little.
        new = {**new, "": [each for opinions in new.values() for each in opinions]}
    groups = [(file, *group) for file, rows in new.items() for group in _groups(rows, usual)]
    found: dict[str, list[Suspicion]] = defaultdict(list)
    normal = sum(each.disputed for each in usual)
    for file, words, rows, least in groups:
        disputed = [each for each in rows if each.disputed]
        if len(disputed) < max(FEWEST_ROWS, least * len(rows)):
            continue
        table = [[len(disputed), len(rows) - len(disputed)], [normal, len(usual) - normal]]
        if fisher_exact(table, alternative="greater").pvalue < LEVEL / len(groups):
            text = (
                f"{name} disputes {len(disputed):,} of {len(rows):,} {words}"
                f"{_commonest(disputed)}. It usually disputes {normal / len(usual):.0%}."
            )
            found[file].append(Suspicion(file, text, disputed))
    pooled = found.pop("", [])
    for of_a_file in found.values() or [pooled]:
        yield from of_a_file[:1]  # The file as a whole, or else its first label.


def renamed(
    new: Mapping[str, Sequence[Opinion]], shares: Mapping[str, float], name: str
) -> Iterator[Suspicion]:
    """A new label that looks like an old one, in a file that oddly has no row of that."""
    for file, rows in new.items():
        present = Counter(each.item.label for each in rows)
        known = sum(count for label, count in present.items() if label in shares)
        for label, count in present.items():
            theirs = [each for each in rows if each.item.label == label]
            old, alike = Counter(str(each.answer) for each in theirs).most_common(1)[0]
            is_missed = old not in present and shares.get(old, 0) * (known + count) >= EXPECTED_ROWS
            if (
                label not in shares
                and known
                and is_missed
                and alike >= max(EXPECTED_ROWS, 0.8 * count)
            ):
                text = (
                    f"no row is labelled {old!r}, and {name} takes {alike:,} of the {count:,} rows "
                    f"with the new label {label!r} for that. Has it been renamed?"
                )
                yield Suspicion(file, text, theirs)


def with_known_labels(rows: Sequence[Opinion], labels: Collection[str]) -> list[Opinion]:
    return [each for each in rows if each.item.label in labels]


def _groups(
    rows: Sequence[Opinion], usual: Sequence[Opinion]
) -> Iterator[tuple[str, Sequence[Opinion], float]]:
    """Each with the share of disputed rows from which it is suspect."""

    def least(some: Sequence[Opinion]) -> float:
        return MORE_THAN_USUAL + (sum(each.disputed for each in some) / len(some) if some else 0)

    yield "new rows", rows, least(usual)
    views: dict[str, Callable[[Opinion], str | None]] = {
        "new rows that it takes for": lambda each: each.answer,
        "new rows labelled": lambda each: each.item.label if each.answer is not None else None,
    }
    for words, label_of in views.items():
        for label, count in Counter(map(label_of, rows)).most_common():
            if label is not None and count >= FEWEST_ROWS:
                # A label that the model was always weak on has to do worse than that.
                before = [each for each in usual if label_of(each) == label]
                share = max(MOST_OF_A_LABEL, least(usual), least(before))
                yield f"{words} {label!r}", [r for r in rows if label_of(r) == label], share


def _commonest(disputed: Sequence[Opinion]) -> str:
    (label, answer), count = Counter((r.item.label, r.answer) for r in disputed).most_common(1)[0]
    return "" if answer is None else f"; {count:,} are labelled {label!r} and look like {answer!r}"


def _test(metric: str, items: Sequence[Item]) -> TestSet:
    task = own_task("the new rows", "suite", metric, items)
    return TestSet(task=task, items=tuple(items), marking=Marking())
