"""The `written_rows` stage."""

from pydantic import JsonValue

from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.stages.asking.pins import PinnedModel, pin_asked, placement_of
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.stages import SOURCE_ROWS


class WritingPins(Pins):
    sources: SourcePins
    teacher: PinnedModel

    def content(self) -> dict[str, JsonValue]:
        return {**self.sources.content(), "the teacher": self.teacher.identity}


WritingJob = Job[WritingPins, Inputs]


def _pin_writing(invocation: Invocation) -> WritingPins:
    assert invocation.recipe.teacher is not None, "the recipe requires one for data.generate"
    teacher = pin_asked(invocation, invocation.recipe.teacher, "teacher")
    return WritingPins(sources=SOURCE_ROWS.pin(invocation), teacher=teacher)


WRITTEN_ROWS = Stage(
    name="written_rows",
    description="The answers, or the questions and answers, that the teacher wrote.",
    version=1,
    build="xtrain_dagster.stages.generate.build:build",
    pin=_pin_writing,
    reads=(
        *SOURCE_ROWS.reads,
        "data.generate",
        "data.questions_per_passage",
        "data.labels",
        "teacher.max_tokens",
        "teacher.examples",
    ),
    ignores=SOURCE_ROWS.ignores,
    stale_after=(*SOURCE_ROWS.stale_after, "teacher.model", "teacher.url", "teacher.extra_body"),
    placement=lambda recipe: placement_of(recipe.teacher),
    needs_torch=False,
    skip=lambda recipe: None if recipe.data.generate else "data.generate is not set.",
    optional=True,
    quotes_rows=True,
)
