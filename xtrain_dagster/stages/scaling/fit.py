"""Every law that a set of runs supports, and where not to trust them."""

from collections.abc import Sequence

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Stored
from xtrain_dagster.stages.scaling.isoflop import IsoFlop, fit_isoflop
from xtrain_dagster.stages.scaling.parametric import MAX_EXPONENT, Parametric, fit_parametric
from xtrain_dagster.stages.scaling.runs import Point
from xtrain_dagster.stages.scaling.study import FEWEST_SIZES

FIT = "fit.json"
FEWEST_RUNS = 6
"""One more than the law has coefficients."""
ALL_PARAMETERS = "every parameter, with the embedding and the output head"
AS_GIVEN = "the file's parameters column"


class Fit(Stored):
    parameter_count: str
    """What N counts."""
    runs: tuple[Point, ...]
    isoflop: IsoFlop | None
    parametric: Parametric
    warnings: tuple[str, ...]


def fit_points(
    points: Sequence[Point], counted: str, resamples: int, warnings: Sequence[str] = ()
) -> Fit:
    # In one order, so that the resamples do not depend on a file's.
    points = sorted(points, key=lambda p: (p.compute_budget, p.parameters, p.final_loss))
    distinct = {(point.parameters, point.tokens) for point in points}
    sizes, lengths = {pair[0] for pair in distinct}, {pair[1] for pair in distinct}
    if len(distinct) < FEWEST_RUNS or min(len(sizes), len(lengths)) < FEWEST_SIZES:
        need = (
            f"A fit needs {FEWEST_RUNS} different runs, of {FEWEST_SIZES} sizes and "
            f"{FEWEST_SIZES} numbers of tokens. There are {len(distinct)}, of {len(sizes)} and "
            f"{len(lengths)}. Add runs."
        )
        raise UsageError(" ".join([need, *warnings]))
    isoflop, edges = fit_isoflop(points, resamples)
    law = fit_parametric(points, resamples)
    return Fit(
        parameter_count=counted,
        runs=tuple(points),
        isoflop=isoflop,
        parametric=law,
        warnings=(*warnings, *edges, *_warnings(law, points)),
    )


def _warnings(law: Parametric, points: Sequence[Point]) -> list[str]:
    warnings, sizes = [], [point.parameters for point in points]
    if len({round(point.compute_budget / points[0].compute_budget, 2) for point in points}) == 1:
        warnings.append(
            "All runs have one budget, so they cannot show how loss falls with compute."
        )
    for name, exponent in (("alpha", law.alpha), ("beta", law.beta)):
        if not 0 < exponent < MAX_EXPONENT:
            warnings.append(
                f"The runs do not settle {name}, which ended at its bound, {exponent:g}."
            )
    flops = points[-1].compute_budget
    if (best := law.best_size(flops)) and not min(sizes) < best < max(sizes):
        warnings.append(
            f"At {flops:.3g} FLOPs the parametric minimum, {best:.3g} parameters, lies beyond the "
            "edge of the sampled range."
        )
    return warnings
