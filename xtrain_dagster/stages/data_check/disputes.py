"""New rows that the live model disputes far more often than the items it was accepted on."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import fisher_exact

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, with_system_prompt
from xtrain_dagster.stages.data_check.rows import Before, Today
from xtrain_dagster.stages.data_check.stages import CheckJob
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task

LABELLED_ROWS, FREE_TEXT_ROWS = 1000, 300
"""The most new rows that are asked about. A third as many show what is usual."""
FEWEST_USUAL = 10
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


def disputed_rows(
    job: CheckJob,
    reporter: Reporter,
    today: Today,
    before: Before,
    accepted: Accepted,
    new: Mapping[str, Positions],
    labels: Mapping[int, str] | None,
) -> Iterator[Finding]:
    """`labels` names each answer, where the answers are labels."""
    most = LABELLED_ROWS if labels else FREE_TEXT_ROWS
    known = {name for answer, name in (labels or {}).items() if answer in before.labels}

    def items_at(positions: Positions, count: int) -> dict[int, Item]:
        """By their ids, which are hashes, so that the sample is even."""
        chosen = sorted(positions.tolist(), key=today.table.ids.__getitem__)[:count]
        turns = {at: [*turn_items("", today.table.row(at))] for at in chosen}
        prompts = (job.recipe.data.system_prompt, accepted.system_prompt)
        last = {at: each[-1] for at, each in turns.items() if each and each[-1].reply}
        return {at: with_system_prompt(item, *prompts) for at, item in last.items()}

    sample, left = {}, most
    for rank, (file, rows) in enumerate(sorted(new.items(), key=lambda pair: len(pair[1]))):
        sample[file] = items_at(rows, math.ceil(left / (len(new) - rank)))
        left -= len(sample[file])
    held = {item.asking: item for test in accepted.tests for item in test.items if item.reply}
    usual = [held[key] for key in sorted(held) if not labels or held[key].label in known]
    if len(usual) < FEWEST_USUAL:
        trained = today.distinct(today.is_own & today.among(before.rows["id"]))
        usual += items_at(trained, most // 3).values()
    items = {at: item for of_a_file in sample.values() for at, item in of_a_file.items()}
    if not items or not usual:
        return

    def score(metric: str, some: Iterable[Item]) -> TaskScores:
        some = tuple(some)
        task = own_task("the new rows", "suite", metric, some)
        test = TestSet(task=task, items=some, marking=Marking())
        return scorer.score(job.references[0].weights, test)

    ask = _on_labels if labels else _on_free_text
    with Scorer(job, reporter) as scorer:
        normal = ask(dict(enumerate(usual[: most // 3])), score)
        found = ask(items, score)
    opinions = {file: [each for each in found if each.position in sample[file]] for file in sample}
    suspected: list[Suspicion] = []
    if labels:
        total = sum(before.labels.values())
        shares = {labels[a]: count / total for a, count in before.labels.items() if a in labels}
        for file, of_a_file in opinions.items():
            suspected += _renamed(of_a_file, shares, before.name)
            opinions[file] = [each for each in of_a_file if each.label in known]
    if normal:
        suspected += _suspicions(opinions, normal, before.name)
    for text, suspects in suspected:
        positions = np.sort([each.position for each in suspects])
        files = today.files_of(positions)
        about = ["file", *sorted(today.digests[file] for file in files)]
        yield finding(about, f"{first_few(files)}: {text}", today.quoted(positions))


def _on_labels(items: Mapping[int, Item], score: Score) -> list[Opinion]:
    """`items` goes by the rows' positions."""
    marks = score("exact_match", items.values())
    wrong = {at: items[at] for at, mark in zip(items, marks.values, strict=True) if not mark}
    losses = dict(zip(wrong, score("loss", wrong.values()).values, strict=True)) if wrong else {}
    return [
        Opinion(at, items[at].label, losses.get(at, 0) > -math.log(UNLIKELY), answer.strip())
        for at, answer in zip(items, marks.answers, strict=True)
    ]


def _on_free_text(items: Mapping[int, Item], score: Score) -> list[Opinion]:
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


def _suspicions(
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


def _renamed(
    rows: Sequence[Opinion], shares: Mapping[str, float], name: str
) -> Iterator[Suspicion]:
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
