"""The time that 250 noisy runs take to fit, and whether SciPy finds a lower minimum.

    python -m benchmarks.scaling.fit_speed [--reference]

With --reference, SciPy's L-BFGS also runs from each of the grid's 4,500 starts, one by one.
"""

import sys
import time

import numpy as np
from scipy.optimize import minimize

from xtrain_dagster.stages.scaling.config import RESAMPLES
from xtrain_dagster.stages.scaling.fit import AS_GIVEN, fit_points
from xtrain_dagster.stages.scaling.parametric import DELTA, GRID, Law
from xtrain_dagster.stages.scaling.runs import Point

LAW = Law(E=1.69, A=406.4, B=410.7, alpha=0.34, beta=0.28)


def noisy_runs(count: int, noise: float, seed: int = 0) -> list[Point]:
    generator = np.random.default_rng(seed)
    sizes, tokens = 10 ** generator.uniform((7, 8.5), (10.3, 11.7), (count, 2)).T
    errors = np.exp(generator.normal(0, noise, count))
    return [
        Point(parameters=n, tokens=d, compute_budget=6 * n * d, final_loss=LAW.loss(n, d) * error)
        for n, d, error in zip(sizes, tokens, errors, strict=True)
    ]


def reference_minimum(points: list[Point], starts: np.ndarray) -> float:
    sizes, tokens, losses = np.log([[p.parameters, p.tokens, p.final_loss] for p in points]).T

    def objective(row: np.ndarray) -> tuple[float, np.ndarray]:
        a, b, e, alpha, beta = row
        terms = np.array([a - alpha * sizes, b - beta * tokens, np.full_like(sizes, e)])
        predicted = np.logaddexp.reduce(terms)
        errors = predicted - losses
        huber = np.where(abs(errors) <= DELTA, errors**2 / 2, DELTA * (abs(errors) - DELTA / 2))
        shares = np.exp(terms - predicted) * errors.clip(-DELTA, DELTA)
        return huber.sum(), np.r_[shares.sum(1), -shares[0] @ sizes, -shares[1] @ tokens]

    return min(minimize(objective, start, jac=True, method="L-BFGS-B").fun for start in starts)


def main() -> None:
    points, began = noisy_runs(250, 0.01), time.perf_counter()
    law = fit_points(points, AS_GIVEN, RESAMPLES).parametric
    print(f"Fitted in {time.perf_counter() - began:.1f} s, to an objective of {law.objective:.9g}.")
    for name, true in LAW:
        print(f"{name}: {getattr(law, name):.4g} in {law.intervals[name]}, and truly {true}")
    if "--reference" in sys.argv:
        began = time.perf_counter()
        lowest = reference_minimum(points, GRID)
        print(f"SciPy took {time.perf_counter() - began:.1f} s, and reached {lowest:.9g}.")


if __name__ == "__main__":
    main()
