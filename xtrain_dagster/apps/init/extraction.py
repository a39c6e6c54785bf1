"""Which answers are themselves personal data, so that redaction would take them away."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from xtrain_dagster.personal_data.json_text import change_leaves
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS, Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.redact import KINDS
from xtrain_dagster.stages.data.eval_sets.answers import THINK_END, read_json
from xtrain_dagster.stages.data.row import Message, Row, with_reply

EVERY_KIND = Redactor(Redaction(kinds=KINDS))
MOSTLY = 0.4
"""Of an answer's characters, as in "The address is jo@example.com"."""
_FIELD_ENDS = re.compile(r"[\n\t,;|]|: ")


def kinds_answered(row: Row) -> Iterator[set[str]]:
    """For each reply that is learnt and is such values, their kinds."""
    asked = Counter[str]()
    for turn in with_reply(row) if row.label is not False else ():
        if turn["role"] != "assistant":
            EVERY_KIND.turn(turn, asked)
        elif turn.get("weight") != 0 and (kinds := _kinds_of_reply(turn, asked)):
            yield kinds


def _kinds_of_reply(reply: Message, asked: Counter[str]) -> set[str]:
    """Of the values that are a reply, or a field of it."""
    text = reply["content"].rpartition(THINK_END)[2]
    structures = [call["function"]["arguments"] for call in reply.get("tool_calls", ())]
    kinds = set[str]()
    if isinstance(parsed := read_json(text), dict | list):
        structures.append(parsed)
    else:
        kinds |= _kinds_mostly(text)
        # A field counts where the prompt has such a value. Otherwise it may be a signature.
        for field in _FIELD_ENDS.split(EVERY_KIND.text(text)):
            kinds |= {kind for kind in asked if field.strip(" -*`.\r") == PLACEHOLDERS[kind]}
    for structure in structures:
        before, after = _leaves(structure), _leaves(EVERY_KIND.value(structure))
        for given, redacted in zip(before, after, strict=True):
            kinds |= _kinds_mostly(given, redacted)
    return kinds


def _leaves(value: object) -> list[str]:
    leaves = []

    def note(leaf: str, _: str) -> str:
        leaves.append(leaf)
        return leaf

    change_leaves(json.dumps(value), note)
    return leaves


def _kinds_mostly(text: str, redacted: str | None = None) -> set[str]:
    """Those of the values that make up most of a text, if they do."""
    rest = EVERY_KIND.text(text) if redacted is None else redacted
    if rest == text:
        return set()
    kinds: set[str] = {kind for kind in KINDS if PLACEHOLDERS[kind] in rest}
    for kind in kinds:
        rest = rest.replace(PLACEHOLDERS[kind], "")
    whole, left = (len("".join(each.split())) for each in (text, rest))
    return kinds if left <= (1 - MOSTLY) * whole else set()
