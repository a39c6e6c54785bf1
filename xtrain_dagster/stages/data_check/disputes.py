"""New rows that the live model disputes far more often than the items it was accepted on."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.stats import fisher_exact

from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.scores import TaskScores

LEVEL = 0.01
FEWEST_ROWS = 3
MORE_THAN_USUAL, MOST_OF_A_LABEL = 0.25, 0.5
UNLIKELY = 0.1
"""A model that gives the row's label more than this is unsure, and does not dispute it."""
EXPECTED_ROWS = 5

Score = Callable[[str, Iterable[Item]], TaskScores]
"""The live model's scores on these items, by the metric of this name."""


@dataclass(frozen=True)
class Opinion:
    """What the live model makes of one row."""

    position: int
    label: str
    disputed: bool
    answer: str | None = None
    """The model's own label."""


Suspicion = tuple[str, Sequence[Opinion]]
"""A sentence, and the rows that it is about."""


def on_labels(items: Mapping[int, Item], score: Score) -> list[Opinion]:
    """`items` goes by the rows' positions."""
    marks = score("exact_match", items.values())
    wrong = {at: items[at] for at, mark in zip(items, marks.values, strict=True) if not mark}
    losses = dict(zip(wrong, score("loss", wrong.values()).values, strict=True)) if wrong else {}
    return [
        Opinion(at, items[at].label, losses.get(at, 0) > -math.log(UNLIKELY), answer.strip())
        for at, answer in zip(items, marks.answers, strict=True)
    ]


def on_free_text(items: Mapping[int, Item], score: Score) -> list[Opinion]:
    """An answer is disputed if it is no likelier after its own question than after another.

    Its loss alone would not do: a harder subject raises that too.
    """
    own, moved = [*items.values()], []
    if len({item.reference for item in own}) < 2:
        return []
    for n, item in enumerate(own):
        other = next(each for each in own[n:] + own[:n] if each.reference != item.reference)
        moved.append(item.model_copy(update={"messages": other.messages}))
    losses = zip(items, score("loss", own).values, score("loss", moved).values, strict=True)
    return [Opinion(at, items[at].label, ours >= theirs) for at, ours, theirs in losses]


def suspicions(
    new: Mapping[str, Sequence[Opinion]], usual: Sequence[Opinion], name: str
) -> list[Suspicion]:
    """One for a file at most: as a whole, or else by a label. `name` is the live release's."""
    if len(new) > 1:  # Each of many small files may say too little.
        new = {**new, "": [each for opinions in new.values() for each in opinions]}
    groups = [(file, *group) for file, rows in new.items() for group in _groups(rows, usual)]
    found: dict[str, Suspicion] = {}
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
            found.setdefault(file, (text, disputed))
    if len(found) > 1:  # All files together count only if none is suspect alone.
        found.pop("", None)
    return list(found.values())


def renamed(rows: Sequence[Opinion], shares: Mapping[str, float], name: str) -> Iterator[Suspicion]:
    """A new label that looks like an old one, in a file that oddly has no row of that."""
    present = Counter(each.label for each in rows)
    known = sum(count for label, count in present.items() if label in shares)
    for label, count in present.items():
        if label in shares or not known:
            continue
        theirs = [each for each in rows if each.label == label]
        old, alike = Counter(str(each.answer) for each in theirs).most_common(1)[0]
        is_missed = old not in present and shares.get(old, 0) * (known + count) >= EXPECTED_ROWS
        if is_missed and alike >= max(EXPECTED_ROWS, 0.8 * count):
            text = (
                f"no row is labelled {old!r}, and {name} takes {alike:,} of the {count:,} rows "
                f"with the new label {label!r} for that. Has it been renamed?"
            )
            yield text, theirs


def _groups(
    rows: Sequence[Opinion], usual: Sequence[Opinion]
) -> Iterator[tuple[str, Sequence[Opinion], float]]:
    """Each with the share of disputed rows from which it is suspect."""

    def least(some: Sequence[Opinion]) -> float:
        return MORE_THAN_USUAL + (sum(each.disputed for each in some) / len(some) if some else 0)

    yield "new rows", rows, least(usual)
    views: dict[str, Callable[[Opinion], str | None]] = {
        "new rows that it takes for": lambda each: each.answer,
        "new rows labelled": lambda each: each.label if each.answer is not None else None,
    }
    for words, label_of in views.items():
        for label, count in Counter(map(label_of, rows)).most_common():
            if label is not None and count >= FEWEST_ROWS:
                # A label that the model was always weak on has to do worse than that.
                before = [each for each in usual if label_of(each) == label]
                share = max(MOST_OF_A_LABEL, least(usual), least(before))
                yield f"{words} {label!r}", [r for r in rows if label_of(r) == label], share


def _commonest(disputed: Sequence[Opinion]) -> str:
    (label, answer), count = Counter((r.label, r.answer) for r in disputed).most_common(1)[0]
    return "" if answer is None else f"; {count:,} are labelled {label!r} and look like {answer!r}"
