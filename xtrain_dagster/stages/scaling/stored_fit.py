"""A study's fit as a stage, so that it is stored."""

from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base import markdown
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Execute, Job, Pins, Reporter, Stage
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.scaling.catalog import StudyFile
from xtrain_dagster.stages.scaling.fit import ALL_PARAMETERS, FIT, fit_points
from xtrain_dagster.stages.scaling.ledger import StudyRecord
from xtrain_dagster.stages.scaling.parametric import Law
from xtrain_dagster.stages.scaling.plot import draw
from xtrain_dagster.stages.scaling.runs import Point, study_points
from xtrain_dagster.stages.scaling.stages import builder_for, recipe_for
from xtrain_dagster.stages.scaling.study import Study
from xtrain_dagster.store.entry import PAGE, Entry, Metrics, Output


class FitPins(Pins):
    points: list[Point]
    warnings: list[str]
    resamples: int

    def content(self) -> dict[str, JsonValue]:
        runs = hash_value([[point.model_dump() for point in self.points], self.warnings])
        return {"the runs": runs, "the resamples": self.resamples}


class FitMetrics(Law, Metrics):
    runs: int
    objective: float
    largest_error: float


SCALING_FIT: Stage[Pins] = Stage(
    name="scaling_fit",
    description="The scaling laws of a study's completed experiments.",
    version=1,
    build=f"{__name__}:build",
    metrics=FitMetrics,
)


def fit_recipe(study: str) -> RecipeFile:
    """A fit reads no data and no setting, so it works when the study's file is gone."""
    settings = Study.model_validate({"data": "unused", "device": "cpu"})
    return recipe_for(StudyFile(study, Path(study), settings, ()))


def fit_study(
    invocation: Invocation, record: StudyRecord, resamples: int, execute: Execute
) -> Entry:
    points, warnings = study_points(record)
    pins = FitPins(points=points, warnings=warnings, resamples=resamples)
    return builder_for(invocation, SCALING_FIT, pins).obtain(SCALING_FIT, execute)[0]


def build(job: Job[FitPins, Inputs], reporter: Reporter) -> Output:
    fit = fit_points(job.pins.points, ALL_PARAMETERS, job.pins.resamples, job.pins.warnings)
    fit.write(job.out / FIT)
    (job.out / PAGE).write_text(markdown.image(draw(fit, None), "The fit") + "\n", encoding="utf-8")
    law = fit.parametric.model_dump(exclude={"intervals", "draws"})
    metrics = FitMetrics(runs=len(fit.runs), **law).as_json()
    return Output(identity=hash_value(law), metrics=metrics, notices=fit.warnings)
