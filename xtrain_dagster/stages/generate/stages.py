"""The `written_rows` stage."""

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_text
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.asking.caps import cost_text
from xtrain_dagster.stages.asking.pins import PinnedModel, pin_asked, placement_of
from xtrain_dagster.stages.data.answer_schema import described_schema
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.entry import Metrics, Unlisted


class WritingPins(Pins):
    sources: SourcePins
    teacher: PinnedModel
    described_schema: str | None = None
    """`data.answer_schema` as it is written, since its descriptions help a teacher."""

    def content(self) -> dict[str, JsonValue]:
        content = {**self.sources.content(), "the teacher": self.teacher.identity}
        content["the teacher's name"] = self.teacher.name
        if self.described_schema:
            content["the schema that the teacher is told"] = hash_text(self.described_schema)
        return content


class WritingMetrics(Metrics):
    teacher: str
    waiting: int
    """Distinct prompts or passages."""
    written: int
    unwritten: dict[str, int]
    """By cause."""
    requests: int
    """This and all below are of this build alone."""
    stored: int
    prompt_tokens: int
    completion_tokens: int
    is_estimate: bool
    """Some of the tokens were not counted by the teacher."""
    cost: Unlisted[float | None] = None

    def headline(self) -> str:
        rows = f"{self.written:,} rows written by {self.teacher}"
        if unwritten := sum(self.unwritten.values()):
            rows += f", {unwritten:,} unwritten"
        cost = "" if self.cost is None else f", cost {cost_text(self.cost)}"
        return f"{rows} ({self.requests:,} requests, {self.stored:,} stored{cost})"


WritingJob = Job[WritingPins, Inputs]


def _pin_writing(invocation: Invocation) -> WritingPins:
    assert invocation.recipe.teacher is not None, "the recipe requires one for data.generate"
    teacher = pin_asked(invocation, invocation.recipe.teacher, "teacher")
    sources = SOURCE_ROWS.pin(invocation)
    schema = described_schema(invocation.file) if sources.answer_schema else None
    return WritingPins(sources=sources, teacher=teacher, described_schema=schema)


def _local_libraries(recipe: Recipe) -> tuple[str, ...]:
    if placement_of(recipe.teacher) != "device":
        return ()
    return ("xtrain_dagster.stages.asking.local", "xtrain_dagster.stages.asking.in_process")


WRITTEN_ROWS = Stage(
    name="written_rows",
    description="The answers, or the questions and answers, that the teacher wrote.",
    version=1,
    build="xtrain_dagster.stages.generate.build:build",
    pin=_pin_writing,
    metrics=WritingMetrics,
    estimates=("xtrain_dagster.stages.generate.build:shares",),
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
    all_cards=True,
    needs_torch=False,
    chosen_libraries=_local_libraries,
    skip=lambda recipe: None if recipe.data.generate else "data.generate is not set.",
    optional=True,
    quotes_rows=True,
)
