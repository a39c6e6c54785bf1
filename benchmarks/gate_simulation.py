"""The gate's own code on simulated nightly models: python -m benchmarks.gate_simulation

Each model is right on 80% of 450 items, on average. Two equal models disagree on 8% of them:
16% of the items are a coin toss, and the others are always right or always wrong. A drop makes
some of the always-right ones wrong. The baseline is far worse, so only the releases can refuse.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from xtrain_dagster.evaluate.gate import Rival, assess
from xtrain_dagster.evaluate.items import Task
from xtrain_dagster.evaluate.report import Report
from xtrain_dagster.evaluate.rules import Rules
from xtrain_dagster.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.recipe.evaluation import Regression

ITEMS, TOSSED, SURE = 450, 72, 324
SLIDE = 0.9
TASK = Task(name="task", source="suite", metric="exact_match", items=ITEMS, fingerprint="items")
RULES = Rules([TASK], Regression())


def model(rng: np.random.Generator, drop: float = 0) -> ModelScores:
    """A model whose true score is `drop` points under the others'."""
    chances = np.zeros(ITEMS)
    chances[:SURE], chances[SURE : SURE + TOSSED] = 1 - drop / 100 * ITEMS / SURE, 0.5
    values = tuple((100.0 * (rng.random(ITEMS) < chances)).tolist())
    scores = TaskScores(fingerprint="items", values=values, weights=(1.0,) * ITEMS)
    return ModelScores(weights="simulated", tasks={"task": scores})


def nights(rng: np.random.Generator, drops: Iterable[float]) -> Iterator[Report]:
    """The verdict on each night's model, after a first release with no drop."""
    live = champion = model(rng)
    for drop in drops:
        candidate = model(rng, drop)
        report = assess(
            RULES, candidate, [Rival("live", "", live), Rival("champion", "", champion)]
        )
        if report.verdict == "pass":
            live, champion = candidate, candidate if report.beats_champion else champion
        yield report


def equal_models_passed(rng: np.random.Generator, years: int) -> float:
    reports = (report for _ in range(years) for report in nights(rng, [0] * 365))
    return float(np.mean([report.verdict == "pass" for report in reports]))


def big_drops_refused(rng: np.random.Generator, trials: int) -> float:
    return float(np.mean([next(nights(rng, [10])).verdict == "fail" for _ in range(trials)]))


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
    print(f"equal models passed, 200 years: {equal_models_passed(rng, 200):.1%}")
    print(f"10-point drops refused, of 5,000: {big_drops_refused(rng, 5000):.1%}")
    first, for_good = slides_stopped(rng, 3000)
    print(f"slides stopped within 7 points, of 3,000: {first:.1%}; for good: {for_good:.1%}")
    for drop in (0, 3, 10):
        covering = intervals_covering(rng, 5000, drop)
        print(f"95% intervals that cover a drop of {drop}, of 5,000: {covering:.1%}")


if __name__ == "__main__":
    main()
