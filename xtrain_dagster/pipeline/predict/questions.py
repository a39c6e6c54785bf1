"""From a row, with or without its answer, to the turns that the gate would ask with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from xtrain_dagster.pipeline.predict.trained import TRANSFORM, TrainedOn
from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import first_of, named_fields
from xtrain_dagster.stages.data.formats import WrongKindError, read_row
from xtrain_dagster.stages.data.row import Message, Row, dump_row
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, column_name, is_blank
from xtrain_dagster.stages.data.vendors.logs import RESPONSES

ASKING = ("input", "prompt", "messages", "text")
"""Those of `data.columns` that hold a row's question."""
ANSWERING = (*names.ANY_REPLY, *names.LABEL, *RESPONSES, "error")
STAND_INS = ("0", "1")
"""For an answer that a transform reads. They pass for text, numbers and JSON."""
MOST_STAND_INS = 16

Values = dict[str, Any]


class Question(NamedTuple):
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    is_untransformed: bool = False
    """As in the gate, a row that `data.transform` drops or cannot read is asked as it is."""


class NoColumnError(BadRowError):
    """The row has no column that a prompt is made from."""


class Questions:
    def __init__(self, trained: TrainedOn, column: str | None, labels: Sequence[str]) -> None:
        """`column` holds the whole question, in place of those that training read."""
        self.trained, self.column, self.columns = trained, column, trained.columns
        self.stand_ins = [STAND_INS, *([labels[:2]] if len(labels) > 1 else [])]
        self.role = next((each for each in ASKING if each in trained.columns), "input")
        self.own_name = trained.columns.get(self.role, column)
        if column:
            system = {k: v for k, v in trained.columns.items() if k == "system"}
            self.columns = system | {self.role: str(self.own_name)}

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
        if self.column:
            record = self._renamed(record, self.column)
        if not self.trained.transform:
            return self._read(record)
        try:
            return self._transformed(record)
        except BadRowError as error:
            with suppress(NoColumnError):
                return self._read(record)._replace(is_untransformed=True)
            raise error

    def _renamed(self, given: Values, column: str) -> Values:
        wanted = column_name(column)
        found = [value for name, value in given.items() if column_name(name) == wanted]
        if not found:
            raise NoColumnError(f"it has no column {column}")
        own = column_name(self.own_name)
        others = {name: value for name, value in given.items() if column_name(name) != own}
        return others | {str(self.own_name): found[0]}

    def _transformed(self, given: Values) -> Question:
        """A transform may read the answer. One is made up for it, if the prompt does not tell."""
        failures = []
        for pair in self.stand_ins:
            try:
                changed, lacking = self._apply(given, pair[0])
                question = self._read(changed)
                if lacking and question != self._read(self._apply(given, pair[1])[0]):
                    raise NoColumnError(f"{TRANSFORM} needs the column {', '.join(lacking)}")
                return question
            except BadRowError as error:
                failures.append(error)
        raise failures[0]

    def _apply(self, given: Values, stand_in: str) -> tuple[Values, list[str]]:
        """The changed row, and the columns that got the stand-in."""
        assert self.trained.transform, "only then is it called"
        lacking = [name for name in self._answer_columns(given) if is_blank(given.get(name))]
        while True:
            try:
                changed = self.trained.transform(deepcopy(given) | dict.fromkeys(lacking, stand_in))
            except Exception as error:  # It is the user's code.
                key = error.args[0] if isinstance(error, KeyError) and error.args else None
                is_new = isinstance(key, str) and key not in (*given, *lacking, stand_in)
                if not is_new or len(lacking) >= MOST_STAND_INS:
                    cause = f"{type(error).__name__}: {error}"
                    raise NoColumnError(f"{TRANSFORM} raised {cause:.200}") from None
                lacking.append(str(key))
                continue
            if not isinstance(changed, dict):
                raise BadRowError(f"{TRANSFORM} drops it")
            return changed, lacking

    def _answer_columns(self, given: Values) -> Iterator[str]:
        columns = self.trained.columns
        yield from (columns[ours] for ours in ("output", "answer") if ours in columns)
        yield from (name for name in given if column_name(name) in names.ANY_REPLY)

    def _read(self, given: Values) -> Question:
        if self.column and (self.own_name in given or not self.trained.transform):
            kept = {*map(column_name, self.columns.values()), *names.SYSTEM, "tools"}
            given = {name: value for name, value in given.items() if column_name(name) in kept}
        try:
            row = _prompt_row(given, self.columns, self.trained.system_prompt)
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


def _prompt_row(given: Values, columns: Mapping[str, str], system_prompt: str | None) -> Row:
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
        if "text" not in fields:
            raise NoColumnError("it has no column that holds a prompt") from None
    fields.put("input", fields.pop("text"), "text")
    return read_row(fields, "prompt", system_prompt)[0]
