"""Running `data.transform` on a row that lacks the answer which the transform reads.

It gets a made-up one, and then another. If the two give the same question, that is the row's.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from xtrain_dagster.pipeline.predict.trained import TRANSFORM
from xtrain_dagster.stages.data.columns import ANY_REPLY
from xtrain_dagster.stages.data.parse import Transform
from xtrain_dagster.stages.data.values import BadRowError, column_name, is_blank

STAND_INS = ("0", "1")
"""They pass for text, numbers and JSON."""
MOST_LACKING = 16

Values = dict[str, Any]
Read = TypeVar("Read")


class NoColumnError(BadRowError):
    """The row has no column that a prompt is made from."""

    def __init__(self, cause: str, lacking: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.lacking = lacking


class UntransformedError(NoColumnError):
    """The transform drops the row or cannot read it, and not for want of a value."""


class LackingError(NoColumnError):
    """The transform needs a value that the row lacks, and no made-up one will do."""

    def __init__(self, lacking: Sequence[str]) -> None:
        super().__init__(
            f"{TRANSFORM} needs the column {' or '.join(lacking)}. Add it; if it is the answer, "
            "any valid value will do",
            lacking,
        )


class _Watched(dict[str, Any]):
    """A row that remembers which names it was asked for."""

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        self.asked: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        self.asked.append(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self.asked.append(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With its own, a copy is made through __getitem__.

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.append(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.asked.append(name)
        return super().pop(name, *default)


def with_stand_ins(
    transform: Transform,
    given: Values,
    answers: Sequence[str],
    labels: Sequence[str],
    read: Callable[[Values], Read],
) -> tuple[Read, list[str]]:
    """What `read` makes of the changed row, and the made-up columns that may be no answer.

    `answers` are the recipe's names for the answer.
    """
    spelt = {column_name(name): name for name in (*answers, *given)}
    wanted = {*ANY_REPLY, *map(column_name, answers)}
    blank = [name for same, name in spelt.items() if same in wanted and is_blank(given.get(name))]
    failures = []
    for first, second in [STAND_INS, *([labels[:2]] if len(labels) > 1 else []), (0, 1)]:
        try:
            changed, lacking = _applied(transform, given, blank, first)
            question = read(changed)
            if lacking and question != read(_applied(transform, given, lacking, second)[0]):
                raise LackingError(lacking)
            return question, [name for name in lacking if column_name(name) not in wanted]
        except LackingError as error:
            failures.append(error)
    raise failures[0]


def _applied(
    transform: Transform, given: Values, lacking: list[str], stand_in: object
) -> tuple[Values, list[str]]:
    """The changed row, and the columns that got the stand-in."""
    row = _Watched(deepcopy(given) | dict.fromkeys(lacking, stand_in))
    try:
        if isinstance(changed := transform(row), dict):
            return dict(changed), lacking
        cause = f"{TRANSFORM} drops it"
    except Exception as error:  # It is the user's code.
        cause = f"{TRANSFORM} raised {type(error).__name__}: {error!s:.200}"
        if isinstance(error, KeyError) and error.args and not _is_a_value(error.args[0], row):
            row.asked.append(error.args[0])  # of a copy
    missed = [name for name in row.asked if isinstance(name, str) and is_blank(given.get(name))]
    if not missed:
        raise UntransformedError(cause)
    if missed[-1] not in lacking and len(lacking) < MOST_LACKING:
        return _applied(transform, given, [*lacking, missed[-1]], stand_in)
    raise LackingError([name for name in lacking if name in missed] or missed[-1:])


def _is_a_value(key: object, row: Values) -> bool:
    """Then it was looked for in a table of the transform's own."""
    return any(isinstance(value, str) and value == key for value in row.values())
