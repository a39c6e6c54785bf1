"""What a teacher or a judge is asked, and what comes back."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from xtrain_dagster.stages.asking.label_sets import LabelSet
from xtrain_dagster.stages.data.row import Message

Failure = Literal["refused", "empty", "cut off", "unreadable", "too long"]
"""`unreadable` is not one of the labels, or breaks the schema. `too long` is said of the prompt."""

BYTES_PER_TOKEN = 4
"""For estimates, where no model has counted."""


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    about: tuple[str, ...]
    """The ids of the rows that it quotes, then any hashes of prompts. Erasing one erases it."""
    tools: tuple[dict[str, Any], ...] = ()
    labels: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None
    examples: tuple[Message, ...] = ()
    """Turns that go before the prompt. A stored reply is used whichever examples it was given."""
    variant: str = ""
    """Tells apart requests that are otherwise the same."""
    max_tokens: int | None = None
    """A lower limit than the recipe's."""
    label_set: LabelSet | None = None
    """Of `labels`. With it, a reply is used too that was chosen from a set that covers it."""
    instruction: str = ""
    """Ends the system prompt. Like the examples, it asks no stored reply again."""

    @property
    def turns(self) -> list[Message]:
        messages = with_instruction(self.messages, self.instruction)
        opening = 1 if messages[0]["role"] == "system" else 0
        return [*messages[:opening], *self.examples, *messages[opening:]]

    @property
    def size(self) -> int:
        """The bytes of all that a model is shown. No tokenizer makes more tokens than that."""
        shown = [self.turns, self.tools, self.labels, self.schema and dict(self.schema)]
        return len(json.dumps(shown, ensure_ascii=False).encode(errors="replace"))


def with_instruction(messages: Sequence[Message], instruction: str) -> tuple[Message, ...]:
    if not instruction:
        return tuple(messages)
    if messages[0]["role"] != "system":
        return ({"role": "system", "content": instruction}, *messages)
    system = f"{messages[0]['content']}\n\n{instruction}"
    return ({"role": "system", "content": system}, *messages[1:])


@dataclass(frozen=True)
class Reply:
    text: str = ""
    """Without reasoning. Under labels it is one of them, and under a schema JSON that fits.

    Calls of tools follow it, each as `<tool_call>{"name": ..., "arguments": ...}</tool_call>`.
    """
    failure: Failure | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0
    """What it took when it was asked: its share of the time, where others were asked beside it."""
    is_new: bool = True
    """False for one that was stored."""
    is_counted: bool = True
    """False where the endpoint gave no `usage`, so that its tokens are estimated."""
    cause: str = ""
    """More on a failure, where there is more to say. It is stored, so it quotes no prompt."""
    not_offered: tuple[str, ...] = ()
    """The labels that have appeared since it was stored."""


@dataclass(frozen=True)
class Spending:
    """What some requests have taken, or would take."""

    requests: int = 0
    stored: int = 0
    """Further requests, whose replies were stored already."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None
    """None without a price."""
    saved: float | None = None
    """What the stored replies would have cost again."""
    is_estimate: bool = False
    """Some of the tokens were not counted by the model."""
    repeated: int = 0
    """Of an estimate's requests, those that were answered with other labels or no examples."""


class Backend(Protocol):
    def answer(self, requests: Sequence[Request], done: Callable[[int, Reply], None]) -> None:
        """Asks each once, and gives `done` its position and its reply as soon as that is there."""
