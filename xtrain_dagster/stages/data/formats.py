"""The forms that each kind of row takes, recognised row by row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from xtrain_dagster.stages.data import columns as names
from xtrain_dagster.stages.data.columns import Fields, first_of
from xtrain_dagster.stages.data.dialogue import (
    cell_text,
    cell_turns,
    exchange_of,
    is_ranking,
    prompt_of,
    with_system,
)
from xtrain_dagster.stages.data.messages import check_order, holds_turns, read_turns, refuse_media
from xtrain_dagster.stages.data.pairs import without_prompt
from xtrain_dagster.stages.data.row import Kind, Message, Row
from xtrain_dagster.stages.data.structures import cell_has_parts
from xtrain_dagster.stages.data.tools import drop_padding, read_tools
from xtrain_dagster.stages.data.values import BadRowError, EmptyRowError, as_text, parsed_or_text
from xtrain_dagster.stages.data.vendors.table import translate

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
    prepare(fields, kind, system_prompt)
    rows = _rows(fields, kind)
    for row in rows:
        if row.tools:
            drop_padding((*row.messages, *row.chosen, *row.rejected), row.tools)
    return rows


def prepare(fields: Fields, kind: Kind | None, system_prompt: str | None) -> None:
    """Rewrites a vendor's fields as xtrain's."""
    if not (kind == "text" and fields.get("text")):
        translate(fields)
    refuse_media(fields)
    if "input_text" in fields:
        for name in ("system_prompt", "input_text", "output_text"):
            fields[name] = cell_text(fields.get(name)).strip()
        system_prompt = system_prompt or DEFAULT_SYSTEM_PROMPT
    fields.default_system = system_prompt or ""


def _rows(fields: Fields, kind: Kind | None) -> list[Row]:
    if kind and (rows := FORMS[kind](fields)):
        if kind in ("conversation", "prompt"):
            _refuse_undesirable(fields)
        return rows
    for found, form in FORMS.items():
        fields.taken.clear()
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
        fields.passed_over.append(f"a {turns.pop()['role']}'s turn after the last reply")
    if not any(each["role"] == "assistant" and "weight" not in each for each in turns):
        raise EmptyRowError("it has no reply to learn from")
    return [Row("", "conversation", checked_turns(turns), tools_of(fields))]


def _preference(fields: Fields) -> list[Row]:
    if (pair := _sides(fields)) is None:
        return []
    prompt, sides = pair
    if all(isinstance(side, str) and not holds_turns(side, "assistant") for side in sides):
        asked = prompt[-1]["content"].strip() if prompt else ""
        if asked or not prompt:
            sides = without_prompt(sides[0], sides[1], asked)
    chosen, rejected = (cell_turns(side, "assistant") for side in sides)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if any(each["role"] == "user" for each in chosen[:shared]):
        system = [each for each in prompt if each["role"] == "system"]
        own = chosen[:shared] if chosen[0]["role"] == "system" else system + chosen[:shared]
        said = " ".join(each["content"] for each in (*own, *chosen))
        if any(each["content"].strip() not in said for each in prompt):
            fields.passed_over.append("a prompt other than the one that both sides begin with")
        prompt = own
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
        fields.passed_over.append("a reply at the end of a pair's prompt")
    prompt = with_system(prompt, fields)
    chosen, rejected = (_reply_to(prompt, side[shared:]) for side in (chosen, rejected))
    if chosen == rejected:
        raise BadRowError("its chosen and rejected replies are the same")
    return [Row("", "preference", tuple(prompt), tools_of(fields), tuple(chosen), tuple(rejected))]


def _sides(fields: Fields) -> tuple[list[Message], list[Any]] | None:
    """A pair's prompt, and its chosen and rejected sides as they are written."""
    chosen, rejected = fields.take(names.CHOSEN), fields.take(names.REJECTED)
    if chosen is not None and rejected is not None:
        return prompt_of(fields) or [], [chosen, rejected]
    if is_ranking(ranked := first_of(fields, names.REPLY)):
        fields.take(names.REPLY)
        if len(ranked) > 2:
            fields.passed_over.append("the replies after the best two")
        return prompt_of(fields) or [], ranked[:2]
    turns = exchange_of(fields) if first_of(fields, names.OTHER_SIDE) else None
    if not turns or turns[-1]["role"] != "assistant":
        return None
    # As in ms-swift: the row is the chosen side, from its last user's turn on.
    end = max((n for n, each in enumerate(turns, 1) if each["role"] == "user"), default=0)
    is_whole = any(each["role"] == "user" for each in cell_turns(rejected, "assistant"))
    return ([], [turns, rejected]) if is_whole else (turns[:end], [turns[end:], rejected])


def _feedback(fields: Fields) -> list[Row]:
    if (given := first_of(fields, names.LABEL)) is not None and (turns := _dialogue(fields)):
        fields.take(names.LABEL)
        label = as_text(given).strip().lower()
        if label not in LABELS:
            raise BadRowError(f"its label, {label[:40]!r}, is neither true nor false")
        prompt, reply = turns[:-1], _reply_to(turns[:-1], turns[-1:])
        return [
            Row("", "feedback", tuple(prompt), tools_of(fields), tuple(reply), (), LABELS[label])
        ]
    return [
        replace(pair, kind="feedback", chosen=reply, rejected=(), label=label)
        for pair in _preference(fields)
        for reply, label in ((pair.chosen, True), (pair.rejected, False))
    ]


def _prompt(fields: Fields) -> list[Row]:
    answer = fields.take(("answer", *names.REFERENCE, *names.REPLY, "solution"))
    if (turns := prompt_of(fields)) is None or (answer is None and "chosen" in fields):
        return []
    if holds_turns(answer, "assistant") or cell_has_parts(answer):
        answer = _reference(cell_turns(answer, "assistant")[-1])
    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        if as_text(answer):
            fields.passed_over.append("a last reply beside the reference answer")
        else:
            answer = _reference(last)
    if answer is not None and not as_text(answer or str(answer)).strip():
        raise EmptyRowError("its answer is empty")
    prompt = checked_turns(with_system(turns, fields))
    return [Row("", "prompt", prompt, tools_of(fields), text=as_text(answer))]


def _reference(reply: Message) -> Any:
    if "weight" in reply:
        raise EmptyRowError("its last reply is marked as not to be learnt")
    return reply["content"] or [call["function"] for call in reply.get("tool_calls", ())]


def _text(fields: Fields) -> list[Row]:
    if not fields.get("text") and (document := _lone_reply(fields)):
        fields.take(names.MESSAGES)
        fields["text"] = document
    if "text" not in fields:
        return []
    if not (text := cell_text(fields.take(("text",)))).strip():
        raise EmptyRowError("its text is empty")
    return [Row("", "text", text=text)]


def _lone_reply(fields: Fields) -> str | None:
    """ms-swift writes a document as a conversation of one turn, the assistant's."""
    given = parsed_or_text(first_of(fields, names.MESSAGES))
    if not isinstance(given, list) or len(given) != 1:
        return None
    first = read_turns(given)[0]
    is_plain = first["role"] == "assistant" and first.keys() == {"role", "content"}
    return first["content"] if is_plain else None


# In the order in which a row is tried when no method decides.
FORMS: Mapping[Kind, Callable[[Fields], list[Row]]] = {
    "conversation": _conversation,
    "preference": _preference,
    "feedback": _feedback,
    "prompt": _prompt,
    "text": _text,
}


def _refuse_undesirable(fields: Fields) -> None:
    """Feedback fits these forms too. A `label` of 0 or "no" may be a class, so it passes."""
    if (given := first_of(fields, names.LABEL)) is None:
        return
    label = as_text(given).strip().lower()
    name = "kto_tag" if fields.get("kto_tag") is not None else "label"
    judges = name == "kto_tag" or label == "undesirable" or (label == "false" and _is_kto(fields))
    if LABELS.get(label) is False and judges:
        raise EmptyRowError(f"its {name} marks the reply as bad, which only kto can learn from")


def _is_kto(fields: Fields) -> bool:
    """By its columns. Beside others, such as a claim and its explanation, "false" is a class."""
    if "label" in fields.mapped or "completion" in fields.spellings:
        return True
    return "output" not in fields.mapped and bool(fields.keys() & {"prompt", *names.MESSAGES})


def _dialogue(fields: Fields) -> list[Message] | None:
    """All turns, the last reply included."""
    turns = exchange_of(fields)
    return None if turns is None else with_system(turns, fields)


def tools_of(fields: Fields) -> tuple[dict[str, Any], ...]:
    given = fields.take(("tools",)) or fields.take(("functions",))
    return tuple(read_tools(given)) if given else ()


def _reply_to(prompt: list[Message], reply: list[Message]) -> list[Message]:
    checked_turns([*prompt, *reply])
    if not reply or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
        raise BadRowError("a reply does not begin and end with the assistant's turn")
    if any("weight" in each for each in reply):
        raise BadRowError("a reply that is to be judged is marked as not to be learnt")
    return reply


def checked_turns(turns: list[Message]) -> tuple[Message, ...]:
    if not any(each["role"] == "user" for each in turns):
        raise EmptyRowError("it has no prompt")
    for each in turns:
        if each["role"] != "tool" and not each["content"].strip() and "tool_calls" not in each:
            raise EmptyRowError(f"the {each['role']}'s turn is empty")
    check_order(turns)
    return tuple(turns)
