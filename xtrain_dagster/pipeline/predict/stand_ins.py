"""Running `data.transform` on a row that lacks the answer which the transform reads.

It gets a made-up one, and then another. If the two give the same question, that is the row's.
"""

from collections.abc import Callable, Sequence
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
    for first, second in [STAND_INS, *([labels[:2]] if len(labels) > 1 else [])]:
        try:
            changed, lacking = _applied(transform, given, blank, first)
            question = read(changed)
            if lacking and question != read(_applied(transform, given, lacking, second)[0]):
                cause = f"{TRANSFORM} needs the column {' or '.join(lacking)}"
                raise NoColumnError(cause, lacking)
            return question, [name for name in lacking if column_name(name) not in wanted]
        except BadRowError as error:
            failures.append(error)
    raise next((each for each in failures if getattr(each, "lacking", None)), failures[0])


def _applied(
    transform: Transform, given: Values, lacking: list[str], stand_in: str
) -> tuple[Values, list[str]]:
    """The changed row, and the columns that got the stand-in."""
    try:
        changed = transform(deepcopy(given) | dict.fromkeys(lacking, stand_in))
    except Exception as error:  # It is the user's code.
        key = error.args[0] if isinstance(error, KeyError) and error.args else None
        is_known = key in (*given, *lacking, stand_in)
        if isinstance(key, str) and not is_known and len(lacking) < MOST_LACKING:
            return _applied(transform, given, [*lacking, key], stand_in)
        raise NoColumnError(f"{TRANSFORM} raised {type(error).__name__}: {error!s:.200}") from None
    if not isinstance(changed, dict):
        raise BadRowError(f"{TRANSFORM} drops it")
    return changed, lacking
