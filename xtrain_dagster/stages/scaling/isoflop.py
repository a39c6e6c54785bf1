"""The best size at each budget, and the power law N = k·Cᵃ through those sizes."""

import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy as np

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.scaling.bootstrap import Floats, Interval, interval
from xtrain_dagster.stages.scaling.runs import Point
from xtrain_dagster.stages.scaling.study import FEWEST_SIZES

SAME_BUDGET = 1.001
"""Budgets within this ratio are one, as when a spreadsheet has rounded them."""
LARGEST_LOG = 200

BestSize = Callable[[Sequence[Point]], float | None]


class Optimum(Record):
    compute_budget: float
    parameters: float


class PowerLaw(Record):
    a: float
    k: float
    intervals: dict[str, Interval | None]
    optima: tuple[Optimum, ...]
    draws: tuple[tuple[float, float], ...]
    """`a` and `k` of each resample."""

    def parameters(self, flops: float) -> float:
        return math.exp(min(math.log(self.k) + self.a * math.log(flops), LARGEST_LOG))


class IsoFlop(Record):
    min_point: PowerLaw | None
    parabola: PowerLaw | None


def curves_of(points: Sequence[Point]) -> dict[float, list[Point]]:
    """By budget, for the budgets at which enough sizes were run."""
    groups: list[list[Point]] = []
    for point in sorted(points, key=lambda each: (each.compute_budget, each.parameters)):
        if not groups or point.compute_budget > groups[-1][0].compute_budget * SAME_BUDGET:
            groups.append([])
        groups[-1].append(point)
    return {_budget(group): group for group in groups if _sizes(group) >= FEWEST_SIZES}


def parabola_of(curve: Sequence[Point]) -> Floats:
    """Loss against ln N, highest power first."""
    return np.polyfit(np.log([p.parameters for p in curve]), [p.final_loss for p in curve], 2)


def fit_isoflop(points: Sequence[Point], resamples: int) -> tuple[IsoFlop | None, list[str]]:
    curves = curves_of(points)
    if len(curves) < 2:
        return None, [
            f"There is no IsoFLOP fit: it takes 2 budgets with {FEWEST_SIZES} sizes each."
        ]
    warnings = [text for flops, curve in curves.items() for text in _edges(flops, curve)]
    if apart := len(points) - sum(map(len, curves.values())):
        warnings.append(
            f"Runs left out of the IsoFLOP fits, because fewer than {FEWEST_SIZES} sizes share "
            f"their budget: {apart}."
        )
    lowest, vertex = (_fit(curves, best, resamples) for best in (_lowest, _vertex))
    return IsoFlop(min_point=lowest, parabola=vertex), warnings


def _fit(curves: dict[float, list[Point]], best: BestSize, resamples: int) -> PowerLaw | None:
    optima = {flops: size for flops, curve in curves.items() if (size := best(curve))}
    if not (law := _line(optima)):
        return None
    generator = np.random.default_rng(0)
    draws: list[tuple[float, float]] = []
    for _ in range(resamples):
        sizes = {}
        for flops, curve in curves.items():
            if size := best([curve[i] for i in generator.integers(len(curve), size=len(curve))]):
                sizes[flops] = size
        if draw := _line(sizes):
            draws.append(draw)
    return PowerLaw(
        a=law[0],
        k=law[1],
        intervals={name: interval([d[i] for d in draws]) for i, name in enumerate("ak")},
        optima=tuple(Optimum(compute_budget=c, parameters=n) for c, n in optima.items()),
        draws=tuple(draws),
    )


def _line(sizes: dict[float, float]) -> tuple[float, float] | None:
    if len(sizes) < 2:
        return None
    slope, offset = np.polyfit(np.log([*sizes]), np.log([*sizes.values()]), 1)
    return (float(slope), math.exp(offset)) if abs(offset) < LARGEST_LOG else None


def _lowest(curve: Sequence[Point]) -> float:
    return min(curve, key=lambda point: point.final_loss).parameters


def _vertex(curve: Sequence[Point]) -> float | None:
    if _sizes(curve) < FEWEST_SIZES:
        return None
    square, linear, _ = parabola_of(curve)
    has_minimum = square > 0 and abs(linear) < 2 * square * LARGEST_LOG
    return math.exp(-linear / (2 * square)) if has_minimum else None


def _edges(flops: float, curve: list[Point]) -> list[str]:
    sizes, vertex, warnings = [point.parameters for point in curve], _vertex(curve), []
    for edge, side in ((min(sizes), "smaller"), (max(sizes), "larger")):
        if _lowest(curve) == edge:
            warnings.append(
                f"At {flops:.3g} FLOPs the lowest loss lies at the edge of the sampled range, at "
                f"{edge:,.0f} parameters. Add {side} models."
            )
    if vertex is None:
        warnings.append(f"At {flops:.3g} FLOPs the parabola has no minimum, so it is left out.")
    elif not min(sizes) < vertex < max(sizes):
        warnings.append(
            f"At {flops:.3g} FLOPs the parabola's minimum, {vertex:.3g} parameters, lies beyond "
            "the edge of the sampled range."
        )
    return warnings


def _sizes(curve: Sequence[Point]) -> int:
    return len({point.parameters for point in curve})


def _budget(curve: list[Point]) -> float:
    budgets = [point.compute_budget for point in curve]
    return budgets[0] if budgets[0] == budgets[-1] else geometric_mean(budgets)
