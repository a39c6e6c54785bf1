"""The gate's own code on simulated nightly models: python -m benchmarks.gate_simulation

Each model is right on 80% of the items, on average. Two equal models disagree on 8% of them:
16% of the items are a coin toss, and the others are always right or always wrong. A drop makes
some of the always-right ones wrong. The baseline is far worse, so only the releases can refuse.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
from numpy.typing import NDArray
from scipy.stats import multinomial

from xtrain_dagster.recipe.evaluation import Regression
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.gate import Rival, assess
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores

ITEMS, TOSSED, SURE = 450, 0.16, 0.72
SLIDE = 0.9
NIGHTS = 365
NEGLIGIBLE = 1e-7

Marks = NDArray[np.bool_]


@dataclass(frozen=True)
class Release:
    marks: Marks
    """On every item that there will ever be."""
    items: int
    """It was accepted on the first so many."""


def chances(items: int, rng: np.random.Generator | None = None) -> NDArray[np.float64]:
    """Of each item being answered rightly; shuffled, for a test that grows."""
    sure, tossed = round(SURE * items), round(TOSSED * items)
    each = np.concatenate([np.ones(sure), np.full(tossed, 0.5), np.zeros(items - sure - tossed)])
    return rng.permutation(each) if rng else each


def model(rng: np.random.Generator, kinds: NDArray[np.float64], drop: float = 0) -> Marks:
    """A model whose true score is `drop` points under the others'."""
    return rng.random(len(kinds)) < np.where(kinds == 1, 1 - drop / 100 / SURE, kinds)


def verdict(candidate: Marks, items: int, live: Release, champion: Release) -> Report:
    """On today's test, and on what each release was accepted on where that is less."""
    sizes = {"today": items, "live": live.items, "champion": champion.items}
    tasks = [
        Task.model_validate(
            {"name": basis, "basis": basis, "items": size, "fingerprint": ""}
            | {"source": "suite", "metric": "exact_match"}
        )
        for basis, size in sizes.items()
        if basis == "today" or size < items
    ]

    def scores(marks: Marks) -> ModelScores:
        values = tuple((100.0 * marks).tolist())
        each = {
            task.name: TaskScores(
                fingerprint="", values=values[: task.items], weights=(1.0,) * task.items
            )
            for task in tasks
        }
        return ModelScores(weights="simulated", tasks=each)

    rivals = [Rival("live", "", scores(live.marks)), Rival("champion", "", scores(champion.marks))]
    return assess(Rules(tasks, Regression()), scores(candidate), rivals)


def share_going_live(items: int, drop: float) -> float:
    """In one comparison. Exact: every count of items lost and gained, weighted by its chance."""
    gain = TOSSED / 4
    counts = [
        (a, b, items - a - b) for a, b in product(range(items + 1), repeat=2) if a + b <= items
    ]
    weights = multinomial(items, [gain + drop / 100, gain, 1 - 2 * gain - drop / 100]).pmf(counts)
    share, place = 0.0, np.arange(items)
    for (lost, gained, _), weight in zip(counts, weights, strict=True):
        if weight > NEGLIGIBLE:
            live = Release((place < lost) | (place >= lost + gained), items)
            share += weight * (verdict(place >= lost, items, live, live).verdict == "pass")
    return share


def nights(
    rng: np.random.Generator, drops: Iterable[float], items: int = ITEMS, growth: float = 0
) -> Iterator[Report]:
    """The verdict on each night's model, after a first release with no drop."""
    kinds = chances(items + int(growth * NIGHTS), rng if growth else None)
    live = champion = Release(model(rng, kinds), items)
    for night, drop in enumerate(drops, 1):
        candidate = Release(model(rng, kinds, drop), items + int(growth * night))
        report = verdict(candidate.marks, candidate.items, live, champion)
        if report.verdict == "pass":
            live, champion = candidate, candidate if report.beats_champion else champion
        yield report


def years_of_equal_models(
    rng: np.random.Generator, years: int, items: int = ITEMS, growth: float = 0
) -> tuple[float, list[int]]:
    """The share that goes live, and each year's longest run of refusals."""
    passed = [
        [report.verdict == "pass" for report in nights(rng, [0] * NIGHTS, items, growth)]
        for _ in range(years)
    ]
    holds = [
        max((len([*run]) for went_live, run in groupby(year) if not went_live), default=0)
        for year in passed
    ]
    return float(np.mean(passed)), holds


def slides_stopped(rng: np.random.Generator, trials: int) -> tuple[float, float]:
    """How often the first refusal comes before a model over 7 points down is live; and how
    often no such model ever slips through, if the refusals are ignored and the slide goes on.
    """
    drops = [SLIDE * night for night in range(1, 16)]
    allowed = sum(drop <= 7 for drop in drops)
    passed = np.array(
        [[report.verdict == "pass" for report in nights(rng, drops)] for _ in range(trials)]
    )
    return 1 - passed[:, : allowed + 1].all(1).mean(), 1 - passed[:, allowed:].any(1).mean()


def intervals_covering(rng: np.random.Generator, trials: int, drop: float) -> float:
    intervals = (next(nights(rng, [drop])).tasks[0].comparisons[0].interval for _ in range(trials))
    return float(np.mean([ends is not None and ends[0] <= -drop <= ends[1] for ends in intervals]))


def main() -> None:
    rng = np.random.default_rng(0)
    for items in (20, 60, 150, 450):
        shares = (f"{drop} worse {share_going_live(items, drop):.1%}" for drop in (0, 5, 10, 20))
        print(f"{items} items, going live: {', '.join(shares)}")
    for items, growth in ((40, 1), (40, 5), (ITEMS, 0)):
        share, holds = years_of_equal_models(rng, 100, items, growth)
        print(
            f"equal models, 100 years from {items} items and {growth} more a night: {share:.1%} go "
            f"live; a year's longest hold is {np.median(holds):.0f} nights at the median, "
            f"{np.quantile(holds, 0.9):.0f} at the ninth decile and {max(holds)} at most"
        )
    first, for_good = slides_stopped(rng, 2000)
    print(f"slides stopped within 7 points, of 2,000: {first:.1%}; for good: {for_good:.1%}")
    for drop in (0, 3, 10):
        covering = intervals_covering(rng, 5000, drop)
        print(f"95% intervals that cover a drop of {drop}, of 5,000: {covering:.1%}")


if __name__ == "__main__":
    main()
