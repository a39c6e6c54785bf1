"""The `teacher_answers` stage."""

from pydantic import JsonValue

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.asking.pins import placement_of
from xtrain_dagster.stages.evaluate.pins import ItemPins, pin_items
from xtrain_dagster.stages.evaluate.stages import ScoreInputs
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS, WritingPins


class TeacherPins(Pins):
    writing: WritingPins
    items: ItemPins

    def content(self) -> dict[str, JsonValue]:
        return self.writing.content()


TeacherJob = Job[TeacherPins, ScoreInputs]


def _pin_teacher(invocation: Invocation) -> TeacherPins:
    return TeacherPins(writing=WRITTEN_ROWS.pin(invocation), items=pin_items(invocation))


def _why_not_asked(recipe: Recipe) -> str | None:
    if all(suite.metric == "loss" for suite in recipe.eval.suites):
        return "no suite marks answers."
    return WRITTEN_ROWS.skip(recipe)


TEACHER_ANSWERS = Stage(
    name="teacher_answers",
    description="The teacher's answers to the test, to set beside the student's.",
    version=1,
    build="xtrain_dagster.stages.generate.teacher_answers:build",
    estimates=("xtrain_dagster.stages.generate.teacher_answers:estimate",),
    pin=_pin_teacher,
    inputs=ScoreInputs,
    # A higher cap may let it ask what a lower one did not.
    reads=(*WRITTEN_ROWS.reads, "teacher.price", "teacher.max_cost", "teacher.max_requests"),
    ignores=WRITTEN_ROWS.ignores,
    placement=lambda recipe: placement_of(recipe.teacher),
    all_cards=True,
    needs_torch=False,
    chosen_libraries=WRITTEN_ROWS.chosen_libraries,
    skip=_why_not_asked,
    optional=True,
    internal=True,
    in_receipt=False,
    quotes_rows=True,
)
