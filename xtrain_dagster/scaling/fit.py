"""Every law that a set of runs supports, and where not to trust them."""

from collections.abc import Sequence
from pathlib import Path

from xtrain_dagster import markdown
from xtrain_dagster.errors import UsageError
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.record import Stored
from xtrain_dagster.scaling.isoflop import IsoFlop, fit_isoflop
from xtrain_dagster.scaling.ledger import Book
from xtrain_dagster.scaling.parametric import MAX_EXPONENT, Parametric, fit_parametric
from xtrain_dagster.scaling.runs import Point, study_points
from xtrain_dagster.scaling.study import FEWEST_SIZES
from xtrain_dagster.store.entry import PAGE, Entry, Ingredients, Output
from xtrain_dagster.store.store import Store

FIT = "fit.json"
KIND, VERSION = "scaling_fit", 1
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
        warnings=(*warnings, *edges, *_doubts(law, points)),
    )


def fit_study(store: Store, book: Book, resamples: int) -> tuple[Entry, bool]:
    """The stored fit, and whether it had to be made."""
    points, warnings = study_points(book)

    def build(out: Path) -> Output:
        from xtrain_dagster.scaling.plot import draw

        fit = fit_points(points, ALL_PARAMETERS, resamples, warnings)
        fit.write(out / FIT)
        (out / PAGE).write_text(markdown.image(draw(fit, None), "The fit") + "\n", encoding="utf-8")
        law = fit.parametric.model_dump(exclude={"intervals", "draws"})
        metrics = {"runs": len(points), **law}
        return Output(identity=hash_value(law), metrics=metrics, notices=fit.warnings)

    runs = hash_value([[point.model_dump() for point in points], warnings])
    pinned = Ingredients(version=VERSION, pinned={"the runs": runs, "the resamples": resamples})
    is_new = store.get(KIND, pinned.key) is None
    return store.obtain(KIND, pinned, build), is_new


def _doubts(law: Parametric, points: Sequence[Point]) -> list[str]:
    doubts, sizes = [], [point.parameters for point in points]
    if len({round(point.compute_budget / points[0].compute_budget, 2) for point in points}) == 1:
        doubts.append("All runs have one budget, so they cannot show how loss falls with compute.")
    for name, exponent in (("alpha", law.alpha), ("beta", law.beta)):
        if not 0 < exponent < MAX_EXPONENT:
            doubts.append(f"The runs do not settle {name}, which ended at its bound, {exponent:g}.")
    flops = points[-1].compute_budget
    if (best := law.best_size(flops)) and not min(sizes) < best < max(sizes):
        doubts.append(
            f"At {flops:.3g} FLOPs the parametric minimum, {best:.3g} parameters, lies beyond the "
            "edge of the sampled range."
        )
    return doubts
