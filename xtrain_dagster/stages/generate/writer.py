"""The table of what a teacher can write."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from xtrain_dagster.base.table import Table
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.asking.request import Failure, Reply, Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.generate.stages import WritingPins

CAUSES: dict[Failure, str] = {
    "refused": "the teacher refused",
    "empty": "the teacher's reply was empty",
    "cut off": "the teacher's reply was cut off",
    "unreadable": "the teacher's reply was not in the form that was asked for",
    "too long": "the prompt is too long for the teacher",
}


@dataclass(frozen=True)
class Waiting:
    """A prompt without an answer, or a passage as a row of text."""

    row: Row
    file: str


@dataclass(frozen=True)
class Written:
    made_from: str
    """The id of the row that was waiting."""
    row: Row | None = None
    """A conversation, still without its id."""
    why_not: str | None = None
    """What rows are counted by comes first. More on this one may follow a colon."""
    passage: str | None = None


class Writer(Protocol):
    notices: list[str]
    most_unwritten: float
    """The share of those that wait which may give no row at all."""

    def requests(self, waiting: Iterable[Waiting]) -> Iterator[Request]:
        """Those that are known before any is answered."""

    def write(
        self, waiting: Iterable[Waiting], total: int, teacher: Respondent
    ) -> Iterator[Written]:
        """At least one for each that is waiting, in their order."""


WRITERS: Table[Callable[[Invocation, WritingPins, list[ReadFile]], Writer]] = Table(
    __package__,
    {
        "answers": "answers:AnswerWriting",
        "questions": "questions:QuestionWriting",
    },
)


def why_failed(reply: Reply) -> str:
    assert reply.failure, "only then is it called"
    return CAUSES[reply.failure] + (f": {reply.cause}" if reply.cause else "")
