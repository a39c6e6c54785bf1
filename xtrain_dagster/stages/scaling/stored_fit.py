"""A study's fit as an entry of the store."""

from pathlib import Path

from xtrain_dagster.base import markdown
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.stages.scaling.fit import ALL_PARAMETERS, FIT, fit_points
from xtrain_dagster.stages.scaling.ledger import Book
from xtrain_dagster.stages.scaling.parametric import Law
from xtrain_dagster.stages.scaling.plot import draw
from xtrain_dagster.stages.scaling.runs import study_points
from xtrain_dagster.store.entry import PAGE, Entry, Ingredients, Metrics, Output
from xtrain_dagster.store.store import Store

KIND, VERSION = "scaling_fit", 1


class FitMetrics(Law, Metrics):
    runs: int
    objective: float
    largest_error: float


def fit_study(store: Store, book: Book, resamples: int) -> tuple[Entry, bool]:
    """The stored fit, and whether it had to be made."""
    points, warnings = study_points(book)

    def build(out: Path) -> Output:
        fit = fit_points(points, ALL_PARAMETERS, resamples, warnings)
        fit.write(out / FIT)
        (out / PAGE).write_text(markdown.image(draw(fit, None), "The fit") + "\n", encoding="utf-8")
        law = fit.parametric.model_dump(exclude={"intervals", "draws"})
        metrics = FitMetrics(runs=len(points), **law).as_json()
        return Output(identity=hash_value(law), metrics=metrics, notices=fit.warnings)

    runs = hash_value([[point.model_dump() for point in points], warnings])
    pinned = Ingredients(version=VERSION, pinned={"the runs": runs, "the resamples": resamples})
    is_new = store.get(KIND, pinned.key) is None
    return store.obtain(KIND, pinned, build), is_new
