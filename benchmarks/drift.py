"""How often the measures of drift err, on simulated releases and traffic.

python benchmarks/drift.py

False alarms: a year of steady traffic is looked at every five minutes, and so busy that every look
has only new prompts. Only a year's most extreme counts can raise an alarm, so those are drawn.
Real shifts: steady traffic shifts, and the requests until the alarm are counted.
"""

import argparse
import json
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr
from scipy.stats import binom

from xtrain_dagster.pipeline.drift.drift import WINDOWS, of_confidence, of_labels
from xtrain_dagster.pipeline.drift.measures import (
    ALARM,
    LEAST_FALL,
    THRESHOLDS,
    HeldOut,
    falls,
    moves,
)
from xtrain_dagster.pipeline.drift.reference import Marks, expected_shares

LOOKS = 365 * 24 * 12
STEP = 50
OUT_OF_SCOPE, SPREAD = 0.6, 1.8
"""The median confidence on such queries, and the spread of every confidence's log-odds."""


@dataclass(frozen=True)
class Case:
    labels: int
    rows: int
    held_out: int
    accuracy: float
    median_confidence: float


CASES = {
    "15 labels": Case(15, 1500, 450, 0.95, 0.99),
    "3 labels, a small test": Case(3, 300, 60, 0.95, 0.99),
    "77 labels": Case(77, 10_000, 3000, 0.9, 0.99),
    "15 labels of 10 rows": Case(15, 150, 450, 0.7, 0.8),
}


class SimulatedRelease:
    """Its labels are equally common, and its mistakes favour some of them."""

    def __init__(self, case: Case, rng: np.random.Generator) -> None:
        self.case, self.rng, self.names = case, rng, [f"label {n}" for n in range(case.labels)]
        self.shares = np.full(case.labels, 1 / case.labels)
        mistakes = rng.dirichlet(np.ones(case.labels))
        self.confusion = case.accuracy * np.eye(case.labels) + (1 - case.accuracy) * mistakes
        wanted = rng.multinomial(case.held_out, self.shares)
        table = rng.multinomial(wanted, self.confusion)
        marks = Marks(*map(self.by_name, (wanted, table.sum(0), table.diagonal())))
        self.expected = expected_shares(
            self.by_name(rng.multinomial(case.rows, self.shares)), marks
        )
        sure = self.confidences(case.held_out, 0)
        self.held_out = HeldOut(case.held_out, {t: float(np.mean(sure < t)) for t in THRESHOLDS})

    def by_name(self, counts: np.ndarray) -> Counter:
        return Counter(dict(zip(self.names, counts.tolist(), strict=True)))

    def confidences(self, count: int, out_of_scope: float) -> np.ndarray:
        is_out = self.rng.random(count) < out_of_scope
        medians = np.where(is_out, OUT_OF_SCOPE, self.case.median_confidence)
        return expit(self.rng.normal(logit(medians), SPREAD))

    def answers(self, count: int, factor: float) -> list[str]:
        """The first label is so many times as common."""
        first = min(0.99, factor * self.shares[0])
        shares = np.array([first, *[(1 - first) / (self.case.labels - 1)] * (self.case.labels - 1)])
        return self.rng.choice(self.names, count, p=shares @ self.confusion).tolist()

    def most_in_a_year(self, window: int, chances: np.ndarray) -> np.ndarray:
        tail = -np.expm1(np.log(self.rng.random(len(chances))) / LOOKS)
        return binom.isf(tail, window, chances).astype(int)

    def confidence_errs(self) -> bool:
        cuts = np.array(THRESHOLDS) - LEAST_FALL
        chances = ndtr((logit(cuts) - logit(self.case.median_confidence)) / SPREAD)
        for window in WINDOWS:
            under = np.maximum.accumulate(self.most_in_a_year(window, chances))
            worst = np.repeat([*(cuts - 1e-9), 1], np.diff([0, *under, window]))
            if falls(worst.tolist(), self.held_out, ALARM):
                return True
        return False

    def labels_err(self) -> bool:
        chances = self.shares @ self.confusion
        for window in WINDOWS:
            most = self.most_in_a_year(window, chances)
            least = window - self.most_in_a_year(window, 1 - chances)
            for n, count in (*enumerate(most), *enumerate(least)):
                counts = chances * (window - count) / (1 - chances[n])
                counts[n] = count
                moved = moves(self.by_name(counts), self.expected, ALARM)
                if any(each.label == self.names[n] for each in moved):
                    return True
        return False

    def requests_until_seen(self, kind: str) -> float:
        most = WINDOWS[-1]
        if kind == "confidence":
            traffic = [*self.confidences(most, 1 / 3).tolist(), *self.confidences(most, 0).tolist()]
        else:
            traffic = [*self.answers(most, 3), *self.answers(most, 1)]
        for count in range(STEP, most + 1, STEP):
            recent = traffic[most - count :][:most]
            if kind == "confidence":
                measure = of_confidence(recent, self.held_out)
            else:
                measure = of_labels(recent, self.expected)
            if measure.state == "drifted":
                return count
        return np.inf


def simulate(case: Case, years: int, shifts: int, seed: int = 0) -> dict:
    rng = np.random.default_rng(seed)
    releases = [SimulatedRelease(case, rng) for _ in range(years)]
    errors = {
        "confidence": [each.confidence_errs() for each in releases],
        "labels": [each.labels_err() for each in releases],
    }
    results = {}
    for kind, erred in errors.items():
        delays = np.array([each.requests_until_seen(kind) for each in releases[:shifts]])
        median = float(np.quantile(delays, 0.5, method="higher"))
        results[kind] = {
            "years_with_a_false_alarm": float(np.mean(erred)),
            "median_requests_until_seen": median if np.isfinite(median) else None,
            **{f"seen_within_{size}": float(np.mean(delays <= size)) for size in WINDOWS},
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=200, help="One release for each.")
    parser.add_argument("--shifts", type=int, default=50)
    options = parser.parse_args()
    results = {name: simulate(case, options.years, options.shifts) for name, case in CASES.items()}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
