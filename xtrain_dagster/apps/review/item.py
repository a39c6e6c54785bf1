"""An answer that a person is to judge, and the cell in which a sheet carries it."""

import base64
import json
import zlib
from typing import Any

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.stages.data.eval_sets.answers import CALL, final_answer, read_calls
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.values import MAX_ROW_BYTES
from xtrain_dagster.traffic.feedback import Feedback

PREFIX = "xtrain:"
"""It keeps a spreadsheet from taking the cell for a formula or a number."""


class ReviewItem(Record):
    """Its fields are those of the feedback on it."""

    id: str
    release: int | None = None
    messages: tuple[dict[str, Any], ...]
    has_default_system: bool = False
    tools: tuple[dict[str, Any], ...] = ()
    answer: dict[str, Any] | None = None
    is_whole: bool = True
    row: str | None = None
    likelier: str | None = None
    """These two are a suspect's."""

    @classmethod
    def of(cls, entry: Feedback) -> "ReviewItem":
        return cls(**{name: value for name, value in entry if name in cls.model_fields})

    @property
    def own_turns(self) -> tuple[Message, ...]:
        return self.messages[1:] if self.has_default_system else self.messages

    @property
    def text(self) -> str:
        turns = self.own_turns
        if len(turns) == 1:
            return turn_text(turns[0])
        return "\n".join(f"{each['role']}: {turn_text(each)}" for each in turns)

    @property
    def answer_text(self) -> str:
        return turn_text(self.answer) if self.answer else ""


class Carried(Stored):
    """The sheet has all of it, so it outlasts the capture and whatever saving does to the text."""

    recipe: str
    item: ReviewItem

    def as_cell(self) -> str:
        packed = zlib.compress(json.dumps(self.as_stored()).encode(), 9)
        return PREFIX + base64.b64encode(packed).decode()

    @classmethod
    def from_cell(cls, cell: str, place: str) -> "Carried":
        """Raises ValueError. zlib's checksum shows any change."""
        unpacker = zlib.decompressobj()
        try:
            packed = base64.b64decode(cell.strip().removeprefix(PREFIX))
            content = unpacker.decompress(packed, 8 * MAX_ROW_BYTES)
        except zlib.error as error:
            raise ValueError(error) from None
        if not unpacker.eof:
            raise ValueError("cut short")
        return cls.from_stored(json.loads(content), place)


def turn_text(said: Message) -> str:
    """Without its reasoning, and with its calls as `turn_of` reads them."""
    text = final_answer(said["content"]) if said["role"] == "assistant" else said["content"]
    functions = (call["function"] for call in said.get("tool_calls") or ())
    calls = (f"{CALL}{json.dumps(each, ensure_ascii=False)}</tool_call>" for each in functions)
    return "\n".join(filter(None, [text, *calls]))


def turn_of(text: str, tools: tuple[dict[str, Any], ...]) -> Message | None:
    """An assistant's turn. None if it calls one of the `tools` in a form that cannot be read."""
    calls = read_calls(text, tools) if tools else []
    if calls is None:
        return None
    offered = [tool.get("function", tool).get("name") for tool in tools]
    if not calls or (CALL not in text and any(name not in offered for name, _ in calls)):
        return turn("assistant", text)
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    content = text.partition(CALL)[0].strip() if CALL in text else ""
    listed = [{"type": "function", "function": each} for each in functions]
    return turn("assistant", content) | {"tool_calls": listed}
