"""The folder of `teacher_answers`: what the teacher replied to the items of the test."""

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.recipe.teacher import Price

TEACHER_REPLIES = "teacher_replies.json"


class TeacherReply(Record):
    id: str
    """The item's."""
    prompt: str
    """By which erasing its row finds it."""
    text: str
    failure: str | None
    prompt_tokens: int
    completion_tokens: int
    is_counted: bool
    """Whether the teacher itself counted those tokens."""
    seconds: float
    """0 for a prompt that it did not take."""


class SuiteReplies(Record):
    items: tuple[TeacherReply, ...]
    left_out: int
    """Items that were not asked, because the teacher had seen their answers."""


class TeacherReplies(Stored):
    teacher: str
    runs_here: bool
    price: Price | None
    closed_book: bool
    """It wrote the rows from documents, and answered the test without them."""
    suites: dict[str, SuiteReplies]
