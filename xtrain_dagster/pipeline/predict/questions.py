"""From a row, with or without its answer, to the turns that the gate would ask with."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from xtrain_dagster.pipeline.predict.stand_ins import (
    STAND_INS,
    NoColumnError,
    Values,
    with_stand_ins,
)
from xtrain_dagster.pipeline.predict.trained import TrainedOn
from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import first_of, named_fields
from xtrain_dagster.stages.data.formats import WrongKindError, read_row
from xtrain_dagster.stages.data.readers.tables import Faulty
from xtrain_dagster.stages.data.row import Message, Row, dump_row
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, column_name
from xtrain_dagster.stages.data.vendors.logs import RESPONSES

ASKING = ("input", "prompt", "messages", "text")
"""Those of `data.columns` that hold a row's question."""
ANSWERING = (*names.ANY_REPLY, *names.LABEL, *RESPONSES, "error")
BESIDE_A_QUESTION = (*names.SYSTEM, "tools")


class Question(NamedTuple):
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    is_untransformed: bool = False
    """As in the gate, a row that `data.transform` drops or cannot read is asked as it is."""


class Questions:
    def __init__(self, trained: TrainedOn, column: str | None, labels: Sequence[str]) -> None:
        """`column` holds the whole question, in place of those that training read."""
        self.trained, self.column, self.labels = trained, column, labels
        columns = trained.columns
        role = next((each for each in ASKING if each in columns), None)
        self.trained_name = columns[role] if role else None
        """What the training rows called the column of the question, if the recipe says."""
        self.answers = [columns[ours] for ours in ("output", "answer") if ours in columns]
        kept = {ours: name for ours, name in columns.items() if ours in (role, "system")}
        self.columns = kept if column else columns
        self.made_up: set[str] = set()
        """The columns that a transform has asked for in vain so far."""
        used = {*names.READ, *map(column_name, self.named)}
        self.used = used - {*ANSWERING, *map(column_name, self.answers)}

    @property
    def named(self) -> tuple[str, ...]:
        """The file's own names for its columns, by which its header is found."""
        if self.column and self.column.isdecimal():
            return (self.column,)
        if self.column:
            return (self.column, *(name for name in self.columns.values() if not name.isdecimal()))
        return (*self.columns.values(),)

    def of(self, record: Values | BadRowError) -> Question:
        """Raises BadRowError."""
        if isinstance(record, BadRowError):
            raise record
        for name, value in record.items():
            if isinstance(value, Faulty) and column_name(name) in self.used:
                raise BadRowError(value.cause)
        if self.column:
            record = self._renamed(record, self.column)
        if not self.trained.transform:
            return self._read(record)
        try:
            return self._transformed(record)
        except BadRowError as error:
            with suppress(NoColumnError):
                return self._read(record, takes_text=False)._replace(is_untransformed=True)
            raise error

    def _renamed(self, given: Values, column: str) -> Values:
        """Where the recipe does not say which column is the question, no other may pass for it."""
        found = [value for name, value in given.items() if column_name(name) == column_name(column)]
        if not found:
            raise NoColumnError(f"it has no column {column}")
        if own := self.trained_name:
            others = {k: v for k, v in given.items() if column_name(k) != column_name(own)}
            return others | {own: found[0]}
        return self._without_others(given) | {"prompt": found[0]}

    def _without_others(self, given: Values) -> Values:
        kept = {*BESIDE_A_QUESTION, *map(column_name, self.columns.values())}
        return {name: value for name, value in given.items() if column_name(name) in kept}

    def _transformed(self, given: Values) -> Question:
        def ask(row: Values) -> Question:
            transform = self.trained.transform
            assert transform, "only then is it called"
            question, made_up = with_stand_ins(
                transform, row, self.answers, self.labels, self._read
            )
            self.made_up.update(made_up)
            return question

        try:
            return ask(given)
        except NoColumnError as error:
            if self.column and not self.trained_name:  # The transform has told its name for it.
                for name in error.lacking:
                    with suppress(NoColumnError):
                        return ask(self._without_others(given) | {name: given["prompt"]})
            raise

    def _read(self, given: Values, *, takes_text: bool = True) -> Question:
        if self.column and self.trained_name in given:
            given = self._without_others(given)
        try:
            system = self.trained.system_prompt
            row = _prompt_row(given, self.columns, system, takes_text=takes_text)
            dump_row(row).encode()
        except UnicodeError:
            raise BadRowError("its text is damaged, or its encoding cannot be told") from None
        except TypeError as error:
            raise BadRowError(f"it holds a value that is not JSON ({error})") from None
        except BadFileError as error:
            raise BadRowError(error.cause) from None
        if row.messages[-1]["role"] == "assistant":
            raise BadRowError("it ends with two turns of the assistant's")
        return Question(row.messages, row.tools)


def _prompt_row(
    given: Values, columns: Mapping[str, str], system_prompt: str | None, *, takes_text: bool
) -> Row:
    fields = named_fields(given, columns)
    if first_of(fields, names.CHOSEN) and first_of(fields, names.REJECTED):
        with suppress(BadRowError):  # A pair's prompt may be the part that both sides begin with.
            return read_row(named_fields(given, columns), "preference", system_prompt)[0]
    for name in ANSWERING:
        fields.pop(name, None)
    # Some formats are told by having an answer. It goes into no prompt.
    fields.put("answer", STAND_INS[0], "answer")
    try:
        return read_row(fields, "prompt", system_prompt)[0]
    except WrongKindError:
        if "text" not in fields or not takes_text:
            raise NoColumnError("it has no column that holds a prompt") from None
    fields.put("input", fields.pop("text"), "text")
    return read_row(fields, "prompt", system_prompt)[0]
