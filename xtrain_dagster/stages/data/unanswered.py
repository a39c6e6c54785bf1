"""Rows that have a prompt and no answer, for `data.generate: answers`."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any

from xtrain_dagster.recipe.data import NO_ANSWER
from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import Fields, first_of, named_fields
from xtrain_dagster.stages.data.dialogue import prompt_of, with_system
from xtrain_dagster.stages.data.formats import checked_turns, prepare, tools_of
from xtrain_dagster.stages.data.row import Message, Row
from xtrain_dagster.stages.data.tools import drop_padding
from xtrain_dagster.stages.data.values import BadRowError, column_name, is_blank

ANSWERS = (*names.ANY_REPLY, *names.CHOSEN, *names.REJECTED)
LIKELY_ANSWERS = frozenset({
    *names.LABEL, "labels", "label_text", "target", "targets", "target_text", "reply", "replies",
    "answers", "responses", "outputs", "assistant", "gold", "ideal", "expected", "expected_output",
    "expected_answer", "expected_response", "correct_answer",
})  # fmt: skip
"""Columns that no format reads beside a prompt, and that as a rule hold its answer."""
LIKELY_CLASSES = frozenset({"category", "class", "intent", "sentiment", "topic", "summary"})
"""The same beside a bare `text`. Beside a prompt they may well only describe it."""
UNANSWERED_TOO = (
    "Under data.generate it also gets the rows whose answer is blank or absent, and must leave "
    "that blank."
)


def read_unanswered(
    fields: Fields, system_prompt: str | None, slices: Collection[str] = ()
) -> Row | None:
    """Its prompt, as it is read beside an answer. None for a row that has an answer or no prompt.

    It changes `fields`, and raises BadRowError.
    """
    if _has_answer(fields) or _has_unnamed_answer(fields, slices):
        return None
    # Some formats are told by their column for the answer.
    fields.update({name: "" for name in ANSWERS if name in fields or name == "output"})
    prepare(fields, "prompt", system_prompt)
    if _has_answer(fields):
        return None
    if (turns := prompt_of(fields)) is None and _is_bare_text(fields):
        fields.put("input", fields.pop("text"), fields.spellings["text"])
        turns = prompt_of(fields)
    if turns and _is_blank_reply(turns[-1]):
        turns.pop()
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        return None
    try:
        row = Row("", "prompt", checked_turns(with_system(turns, fields)), tools_of(fields))
    except BadRowError:
        if any(turn["role"] == "assistant" for turn in turns):
            return None  # Up to its last reply, the chat may be sound.
        raise
    if row.tools:
        drop_padding(row.messages, row.tools)
    return row


def with_blank_answer(
    transform: Callable[[dict[str, Any]], Any], given: dict[str, Any], columns: Mapping[str, str]
) -> Any:
    """To a transform, a file without the answer's column is one in which that is blank."""
    try:
        return transform(deepcopy(given))
    except KeyError as error:
        name = next(iter(error.args), None)
        mapped = [column_name(theirs) for ours, theirs in columns.items() if ours in ANSWERS]
        is_answer = column_name(name) in (*names.ANY_REPLY, *mapped)
        if not is_answer or _has_answer(named_fields(given, columns)):
            raise
        return transform(given | {str(name): ""})


def _has_answer(fields: Fields) -> bool:
    return not all(_is_missing(fields[name]) for name in ANSWERS if name in fields)


def _has_unnamed_answer(fields: Fields, slices: Collection[str]) -> bool:
    """The teacher's would replace it. A blank answer says that no other column is one."""
    if any(name in fields for name in ANSWERS):
        return False
    likely = LIKELY_ANSWERS | LIKELY_CLASSES if "text" in fields else LIKELY_ANSWERS
    present = likely.intersection(fields).difference(map(column_name, slices))
    return not all(_is_missing(fields[name]) for name in present)


def _is_missing(answer: Any) -> bool:
    if isinstance(answer, str):
        return answer.strip() in ("", *NO_ANSWER)
    return is_blank(answer) and answer not in ({}, [])


def _is_blank_reply(turn: Message) -> bool:
    is_plain = turn["role"] == "assistant" and turn.keys() <= {"role", "content", "name"}
    return is_plain and not turn["content"].strip()


def _is_bare_text(fields: Fields) -> bool:
    """Beside a label it has been answered, in columns that the recipe has yet to name."""
    return "text" in fields and _is_missing(first_of(fields, names.LABEL))
