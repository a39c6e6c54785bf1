"""Row formats, recognised row by row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import first_of
from xtrain_dagster.stages.data.messages import (
    check_order,
    holds_turns,
    join_calls,
    read_tools,
    read_turns,
    refuse_media,
    turn,
)
from xtrain_dagster.stages.data.pairs import without_prompt
from xtrain_dagster.stages.data.row import Kind, Message, Row
from xtrain_dagster.stages.data.values import BadRowError, EmptyRowError, as_text, structured

Fields = dict[str, Any]

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."
LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable"), False),
}


class WrongKindError(BadRowError):
    """The row fits no form of the kind that the method takes."""

    def __init__(self, found: Kind | None) -> None:
        self.found = found


def read_row(fields: Fields, kind: Kind | None, system_prompt: str | None = None) -> list[Row]:
    """One row, still without its id; two where a preference pair serves as feedback."""
    refuse_media(fields)
    if "input_text" in fields:
        stripped = ("system_prompt", "input_text", "output_text")
        fields = fields | {name: as_text(fields.get(name)).strip() for name in stripped}
        system_prompt = system_prompt or DEFAULT_SYSTEM_PROMPT
    if system_prompt and not as_text(first_of(fields, names.SYSTEM)).strip():
        fields = fields | {"system": system_prompt}
    if kind and (rows := FORMS[kind](fields)):
        return rows
    for found, form in FORMS.items():
        try:
            rows = form(fields)
        except BadRowError:
            if kind is None:
                raise
            raise WrongKindError(found) from None
        if rows and kind is None:
            return rows
        if rows:
            raise WrongKindError(found)
    raise WrongKindError(None)


def _conversation(fields: Fields) -> list[Row]:
    if (turns := _dialogue(fields)) is None:
        return []
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    if not any(each["role"] == "assistant" and "weight" not in each for each in turns):
        raise EmptyRowError("it has no reply to learn from")
    return [Row("", "conversation", _checked(turns), _tools(fields))]


def _preference(fields: Fields) -> list[Row]:
    sides = [first_of(fields, names.CHOSEN), first_of(fields, names.REJECTED)]
    if None in sides and _is_ranking(ranked := first_of(fields, names.REPLY)):
        sides = ranked[:2]
    if None in sides:
        return []
    prompt = _asked(fields) or []
    if all(isinstance(side, str) and not holds_turns(side) for side in sides):
        asked = prompt[-1]["content"].strip() if prompt else ""
        if asked or not prompt:
            sides = without_prompt(sides[0], sides[1], asked)
    chosen, rejected = (_turns(side, "assistant") for side in sides)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if any(each["role"] == "user" for each in chosen[:shared]):
        system = [each for each in prompt if each["role"] == "system"]
        prompt = chosen[:shared] if chosen[0]["role"] == "system" else system + chosen[:shared]
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    prompt = _with_system(prompt, fields)
    chosen, rejected = (_reply_to(prompt, side[shared:]) for side in (chosen, rejected))
    if chosen == rejected:
        raise BadRowError("its chosen and rejected replies are the same")
    return [Row("", "preference", tuple(prompt), _tools(fields), tuple(chosen), tuple(rejected))]


def _feedback(fields: Fields) -> list[Row]:
    if "label" in fields and (turns := _dialogue(fields)) is not None:
        label = as_text(fields["label"]).strip().lower()
        if label not in LABELS:
            raise BadRowError(f"its label, {label[:40]!r}, is neither true nor false")
        prompt, reply = turns[:-1], _reply_to(turns[:-1], turns[-1:])
        return [Row("", "feedback", tuple(prompt), _tools(fields), tuple(reply), (), LABELS[label])]
    return [
        replace(pair, kind="feedback", chosen=reply, rejected=(), label=label)
        for pair in _preference(fields)
        for reply, label in ((pair.chosen, True), (pair.rejected, False))
    ]


def _prompt(fields: Fields) -> list[Row]:
    answer = first_of(fields, ("answer", *names.REPLY))
    if (turns := _asked(fields)) is None or (answer is None and "chosen" in fields):
        return []
    if holds_turns(answer):
        answer = read_turns(answer)[-1]["content"]
    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        calls = [call["function"] for call in last.get("tool_calls", ())]
        answer = as_text(answer) or last["content"] or calls
    if answer is not None and not as_text(answer or str(answer)).strip():
        raise EmptyRowError("its answer is empty")
    prompt = _checked(_with_system(turns, fields))
    return [Row("", "prompt", prompt, _tools(fields), text=as_text(answer))]


def _text(fields: Fields) -> list[Row]:
    if "text" not in fields:
        return []
    if not (text := as_text(fields["text"])).strip():
        raise EmptyRowError("its text is empty")
    return [Row("", "text", text=text)]


# In the order in which a row is tried when no method decides.
FORMS: Mapping[Kind, Callable[[Fields], list[Row]]] = {
    "conversation": _conversation,
    "preference": _preference,
    "feedback": _feedback,
    "prompt": _prompt,
    "text": _text,
}


def _dialogue(fields: Fields) -> list[Message] | None:
    """All turns, the last reply included."""
    turns, reply = _asked(fields), first_of(fields, names.REPLY)
    if turns is None or _is_ranking(reply):
        return None
    if not (turns and turns[-1]["role"] == "assistant"):
        if reply is not None:
            turns += _turns(reply, "assistant")
        elif first_of(fields, names.MESSAGES) is None or "chosen" in fields:
            return None
    return _with_system(turns, fields)


def _asked(fields: Fields) -> list[Message] | None:
    messages = first_of(fields, names.MESSAGES)
    if messages:
        return join_calls(read_turns(messages))
    prompt, context = first_of(fields, names.PROMPT), first_of(fields, names.CONTEXT)
    if isinstance(context, dict) and "messages" in context:
        return read_turns(context["messages"])
    if prompt is None and context is None:
        return None if messages is None else []
    if holds_turns(prompt or context):
        return read_turns(prompt or context)
    history = structured(fields.get("history")) or []
    if holds_turns(history):
        turns = read_turns(history)
    elif type(history) is list and all(type(each) is list and len(each) == 2 for each in history):
        roles = ("user", "assistant")
        turns = [turn(roles[i], as_text(pair[i])) for pair in history for i in (0, 1)]
    else:
        raise BadRowError("its history is not a list of question and answer pairs")
    parts = [text for text in map(as_text, (prompt, context)) if text.strip()]
    return [*turns, turn("user", "\n\n".join(parts))]


def _turns(value: Any, role: str) -> list[Message]:
    if holds_turns(value):
        return join_calls(read_turns(value))
    return [turn(role, as_text(value) if value != [] else "")]


def _is_ranking(reply: Any) -> bool:
    return type(reply) is list and len(reply) > 1 and all(type(each) is str for each in reply)


def _with_system(turns: list[Message], fields: Fields) -> list[Message]:
    turns = [each for each in turns if each["role"] != "system" or each["content"].strip()]
    system = as_text(first_of(fields, names.SYSTEM))
    if system.strip() and not (turns and turns[0]["role"] == "system"):
        return [turn("system", system), *turns]
    return turns


def _tools(fields: Fields) -> tuple[dict[str, Any], ...]:
    nested = fields["input"] if isinstance(fields.get("input"), dict) else {}
    return tuple(read_tools(first_of(fields, ("tools", "functions")) or nested.get("tools")))


def _reply_to(prompt: list[Message], reply: list[Message]) -> list[Message]:
    _checked([*prompt, *reply])
    if not reply or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
        raise BadRowError("a reply does not begin and end with the assistant's turn")
    return reply


def _checked(turns: list[Message]) -> tuple[Message, ...]:
    if not any(each["role"] == "user" for each in turns):
        raise EmptyRowError("it has no prompt")
    for each in turns:
        if each["role"] != "tool" and not each["content"].strip() and "tool_calls" not in each:
            raise EmptyRowError(f"the {each['role']}'s turn is empty")
    check_order(turns)
    return tuple(turns)
