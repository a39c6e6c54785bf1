"""The law L(N, D) = E + A/N^alpha + B/D^beta, by the Huber loss of its logarithm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.scaling.bootstrap import Floats, Interval, interval
from xtrain_dagster.stages.scaling.lbfgs import descend
from xtrain_dagster.stages.scaling.runs import Point

DELTA = 1e-3
_LOGS, _EXPONENTS = range(0, 26, 5), (0, 0.5, 1, 1.5, 2)
GRID = np.array([*product(_LOGS, _LOGS, (-1, -0.5, 0, 0.5, 1), _EXPONENTS, _EXPONENTS)])
"""ln A, ln B, ln E, alpha and beta of each start."""
GRID_EVALUATIONS = 100
FINALISTS = 24
"""The best of the grid's results, which SciPy then takes to convergence."""
MAX_EXPONENT = 4.0
BOUNDS = [(-30.0, 30.0)] * 3 + [(0.0, MAX_EXPONENT)] * 2
CELLS = 2**15
"""Starts times runs at a time: what stays in a core's cache."""
NEGLIGIBLE = -40
"""The logarithm of a term that cannot matter. Far below it, floats turn subnormal and slow."""


class Law(Record):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: float, tokens: float) -> float:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_size(self, flops: float) -> float | None:
        """None where the loss does not fall with both, or no whole model and token would do."""
        if min(self.alpha, self.beta) <= 0:
            return None
        balance = math.log(self.alpha * self.A) - math.log(self.beta * self.B)
        log_size = (balance + self.beta * math.log(flops / 6)) / (self.alpha + self.beta)
        return math.exp(log_size) if 0 < log_size < math.log(flops / 6) else None


class Parametric(Law):
    intervals: dict[str, Interval | None]
    objective: float
    """The sum of the Huber losses."""
    largest_error: float
    """Of the law on the runs it was fitted to, as a share of the run's loss."""
    draws: tuple[Law, ...]


@dataclass(frozen=True)
class _Problem:
    """ln N and ln D are centred, which frees ln A and ln B from the exponents."""

    sizes: Floats
    tokens: Floats
    losses: Floats

    def at(self, rows: Floats) -> tuple[Floats, Floats]:
        a, b, e, alpha, beta = rows.astype(self.losses.dtype).T[:, :, None]
        terms = [a - alpha * self.sizes, b - beta * self.tokens, e]
        top = np.maximum(np.maximum(terms[0], terms[1]), e)
        parts = [np.exp(np.maximum(term - top, NEGLIGIBLE)) for term in terms]
        total = parts[0] + parts[1] + parts[2]
        errors = top + np.log(total) - self.losses
        slopes = np.minimum(np.maximum(errors, -DELTA), DELTA)
        values = (slopes * (errors - slopes / 2)).sum(1, dtype=float)
        slopes /= total
        by_a, by_b, by_e = (part * slopes for part in parts)
        sums = [by_a.sum(1), by_b.sum(1), by_e.sum(1), -(by_a @ self.sizes), -(by_b @ self.tokens)]
        # In units of δ, so that the solvers' tolerances are not above the values themselves.
        return values / DELTA, np.array(sums, float).T / DELTA

    def at_many(self, rows: Floats) -> tuple[Floats, Floats]:
        size = max(1, CELLS // len(self.losses))
        parts = [self.at(rows[start : start + size]) for start in range(0, len(rows), size)]
        return np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])

    def converge(self, start: Floats) -> tuple[float, Floats]:
        def objective(row: Floats) -> tuple[float, Floats]:
            values, gradients = self.at(row[None])
            return values[0], gradients[0]

        options = {"ftol": 1e-13, "gtol": 1e-9, "maxiter": 500}
        start = np.clip(start, *np.transpose(BOUNDS))
        found = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=BOUNDS, options=options
        )
        return float(found.fun), found.x


def fit_parametric(points: Sequence[Point], resamples: int) -> Parametric:
    logs = np.log([[p.parameters, p.tokens, p.final_loss] for p in points])
    middle = logs[:, :2].mean(0)
    logs[:, :2] -= middle
    starts = GRID.copy()
    starts[:, :2] -= starts[:, 3:] * middle
    rough = _Problem(*np.ascontiguousarray(logs.T, np.float32))
    reached, values = descend(rough.at_many, starts, GRID_EVALUATIONS)
    finalists = map(_Problem(*logs.T).converge, reached[np.argsort(values)[:FINALISTS]])
    value, best = min(finalists, key=lambda pair: pair[0])

    def law_of(row: Floats) -> Law:
        a, b = np.exp(row[:2] + row[3:] * middle)
        return Law(E=math.exp(row[2]), A=a, B=b, alpha=row[3], beta=row[4])

    picks = np.random.default_rng(0).integers(len(points), size=(resamples, len(points)))
    draws = tuple(law_of(_Problem(*logs[pick].T).converge(best)[1]) for pick in picks)
    law = law_of(best)
    return Parametric(
        **dict(law),
        intervals={name: interval([getattr(d, name) for d in draws]) for name in Law.model_fields},
        objective=value * DELTA,
        largest_error=max(abs(law.loss(p.parameters, p.tokens) / p.final_loss - 1) for p in points),
        draws=draws,
    )
