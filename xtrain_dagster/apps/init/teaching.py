"""Who a new recipe asks, how often, and what the user should know of that."""

from xtrain_dagster.apps.init.asked_models import Engaged, how_to_name, largest_for
from xtrain_dagster.apps.init.held_out import LARGER_SHARE, PEOPLES_ITEMS, TestShare
from xtrain_dagster.apps.init.survey import Survey
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.teacher import AskedModel, Teacher
from xtrain_dagster.stages.data.row import Row

TO_BE_WRITTEN = "(the teacher's answer)"
PLANTED_ANSWERS, MODELS_MARKED = 180, 2


def engage_teacher(
    named: AskedModel | None, found: Survey, test: TestShare, device: Device, place: str
) -> Engaged:
    """It also takes the test, where that has people's answers."""
    if named is None:
        if (largest := largest_for(device)) is None:
            lacks = "prompts without answers" if found.generate == "answers" else "documents"
            raise UsageError(
                f"{place} has {lacks}, and this machine has too little memory for a good teacher. "
                f"Name one with {how_to_name('teacher')}."
            )
        named = AskedModel(model=largest)
    return Engaged(named, found.total_waiting + (0 if test.by_teacher else test.rows))


def engage_judge(named: AskedModel, test: TestShare) -> Engaged:
    """It takes its own test, and then marks the answers of the baseline and the candidate."""
    return Engaged(named, PLANTED_ANSWERS + MODELS_MARKED * test.rows)


def teacher_notices(teacher: Engaged, found: Survey, test: TestShare, *, chosen: bool) -> list[str]:
    what = "the documents' text" if found.generate == "questions" else "the rows"
    notices = teacher.sending(what, "teacher")
    if chosen:
        notices.append(
            f"The teacher is {teacher.spec.model}, chosen to fit this machine; a run downloads it. "
            f"The model will be no better than its teacher. Name a better one with "
            f"{how_to_name('teacher')}."
        )
    if found.generate == "questions" and test.by_teacher:
        notices.append(
            "The test has some of the teacher's questions, which training never sees. It can stop "
            "a model that got worse, but does not show which facts were learnt. For that, add a "
            "suite with your own questions and metric: contains."
        )
    elif test.by_teacher:
        notices.append(
            "The test shows agreement with the teacher, and not accuracy. For that, answer "
            f"{PEOPLES_ITEMS / LARGER_SHARE:.0f} rows yourself and run init again, or add a "
            "suite with your own answers."
        )
    if found.generate == "questions" and found.file_types == ["TXT"]:
        notices.append(
            "The text is read as documents. If it lists prompts, pass --generate answers."
        )
    if found.generate == "answers" and not found.rows:
        if test.labels:
            notices.append("Answer a row or two of each label: the teacher is shown them.")
        else:
            notices.append("The teacher answers in its own words. For labels, pass --labels A,B,C.")
    return notices


def as_answered(row: Row, answer: str = TO_BE_WRITTEN) -> Row:
    turns = row.messages or ({"role": "user", "content": "(the teacher's question)"},)
    return Row(
        row.id, "conversation", (*turns, {"role": "assistant", "content": answer}), row.tools
    )


def rows_to_expect(found: Survey, test: TestShare) -> list[Row]:
    """For choosing lengths: the sample, with answers as long as the teacher's may be."""
    if not found.generate:
        return found.rows
    size = Teacher.model_fields["max_tokens"].default
    if test.labels or found.generate == "questions":
        size = 100
    return [*found.rows, *(as_answered(row, "x" * size) for row in found.waiting)]
