"""From a row, with or without its answer, to the turns that the gate would ask with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from xtrain_dagster.pipeline.predict.shown_columns import ASKING, unshown
from xtrain_dagster.pipeline.predict.stand_ins import (
    STAND_INS,
    NoColumnError,
    UntransformedError,
    Values,
    with_stand_ins,
)
from xtrain_dagster.pipeline.predict.trained import TrainedOn
from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import first_of, named_fields
from xtrain_dagster.stages.data.formats import DEFAULT_SYSTEM_PROMPT, WrongKindError, read_row
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.readers.tables import Faulty
from xtrain_dagster.stages.data.row import Message, Row, dump_row
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, column_name
from xtrain_dagster.stages.data.vendors.logs import RESPONSES

ANSWERING = (*names.ANY_REPLY, *names.LABEL, *RESPONSES, "error")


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
        self.unasked: set[str] = set()
        """The columns so far whose names alone would have put them into a prompt."""
        used = {*names.READ, *map(column_name, self.columns.values())}
        self.used = used - {*ANSWERING, *map(column_name, self.answers)}

    def hints(self, part: str | None, leave_out: Callable[[str], None]) -> Hints:
        """The question's column alone marks a header, since the file need have no other."""
        trained = self.trained
        named = [name for ours, name in self.columns.items() if ours in ASKING]
        if any(map(str.isdecimal, named)) and not all(map(str.isdecimal, self.columns.values())):
            named = [*self.columns.values()]  # A number among names is a name too.
        return Hints(
            split=trained.split,
            columns=(self.column,) if self.column else (*named,),
            whole_documents=trained.whole_documents,
            part=part,
            one_line_rows=bool(trained.tested and not trained.tested.line_breaks),
            leave_out=leave_out,
        )

    def of(self, record: Values | BadRowError) -> Question:
        """Raises BadRowError."""
        if isinstance(record, BadRowError):
            raise record
        if self.column:
            record = self._renamed(record, self.column)
        if not self.trained.transform:
            return self._read(record, record)
        self._refuse_faulty(record)
        try:
            return self._transformed(record)
        except UntransformedError as error:
            with suppress(NoColumnError):
                return self._read(record, record, takes_text=False)._replace(is_untransformed=True)
            raise error

    def _refuse_faulty(self, given: Values) -> None:
        for name, value in given.items():
            if isinstance(value, Faulty) and column_name(name) in self.used:
                raise BadRowError(value.cause)

    def _renamed(self, given: Values, column: str) -> Values:
        """Where the recipe does not say which column is the question, no other may pass for it."""
        found = [value for name, value in given.items() if column_name(name) == column_name(column)]
        if not found:
            raise NoColumnError(f"it has no column {column}")
        if own := self.trained_name:
            others = {k: v for k, v in given.items() if column_name(k) != column_name(own)}
            return others | {own: found[0]}
        return self._without_others(given) | {"prompt": found[0]}

    def _without_others(self, given: Values, *kept: str) -> Values:
        """The answer stays for the transform. It goes into no prompt."""
        wanted = {*ANSWERING, *map(column_name, (*self.columns.values(), *self.answers, *kept))}
        return {name: value for name, value in given.items() if column_name(name) in wanted}

    def _transformed(self, given: Values) -> Question:
        def ask(row: Values) -> Question:
            transform = self.trained.transform
            assert transform, "only then is it called"
            question, made_up = with_stand_ins(
                transform, row, self.answers, self.labels, partial(self._read, row)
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

    def _shown(self, written: Values, given: Values) -> Values:
        """`given` is the row after the transform, less what the model must not see."""
        read = (name for name in given if column_name(name) in names.READ)
        made = [name for name in read if name not in written or written[name] != given[name]]
        if self.column and self.trained_name:
            return self._without_others(given, *made)
        if self.column:
            return given
        left_out = unshown(given, self.columns, self.trained, made)
        self.unasked.update(name for name in left_out if given[name] != self.trained.system_prompt)
        return {name: value for name, value in given.items() if name not in left_out}

    def _read(self, written: Values, given: Values, *, takes_text: bool = True) -> Question:
        self._refuse_faulty(given := self._shown(written, given))
        system = self.trained.system_prompt
        try:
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
        # The format of `input_text` brings a system prompt, which the release may never have had.
        is_brought = not system and "input_text" in map(column_name, given)
        had_own = self.trained.tested and self.trained.tested.own_system_prompts
        if is_brought and not had_own and row.messages[0]["content"] == DEFAULT_SYSTEM_PROMPT:
            return Question(row.messages[1:], row.tools)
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
