"""The table of what a teacher can write."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from xtrain_dagster.base.table import Table
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.asking.request import Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.ingest import ReadFile
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.generate.stages import WritingPins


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
    passage: str | None = None


class Writer(Protocol):
    def requests(self, waiting: Iterable[Waiting]) -> Iterator[Request]:
        """Those that are known before any is answered."""

    def write(
        self, waiting: Iterable[Waiting], total: int, teacher: Respondent
    ) -> Iterator[Written]:
        """At least one for each that is waiting, in their order."""


WRITERS: Table[Callable[[Recipe, WritingPins, list[ReadFile]], Writer]] = Table(
    __package__,
    {
        "answers": "answers:AnswerWriting",
        "questions": "questions:QuestionWriting",
    },
)
