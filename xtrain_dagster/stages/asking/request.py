"""What a teacher or a judge is asked, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from xtrain_dagster.stages.data.row import Message

Failure = Literal["refused", "empty", "cut off", "unreadable", "too long"]
"""`unreadable` is not one of the labels, or breaks the schema. `too long` is said of the prompt."""


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    about: tuple[str, ...]
    """The ids of the rows that it quotes. Erasing one of them erases the reply."""
    tools: tuple[dict[str, Any], ...] = ()
    labels: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None
    examples: tuple[Message, ...] = ()
    """Turns that go before the prompt. A stored reply is used whichever examples it was given."""
    variant: str = ""
    """Tells apart requests that are otherwise the same."""
    max_tokens: int | None = None
    """A lower limit than the recipe's."""

    @property
    def turns(self) -> list[Message]:
        opening = 1 if self.messages[0]["role"] == "system" else 0
        return [*self.messages[:opening], *self.examples, *self.messages[opening:]]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    """Without reasoning. Under labels it is one of them, and under a schema JSON that fits."""
    failure: Failure | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0
    """What it took when it was asked: its share of the time, where others were asked beside it."""
    is_new: bool = True
    """False for one that was stored."""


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


class Backend(Protocol):
    def answer(self, requests: Sequence[Request], done: Callable[[int, Reply], None]) -> None:
        """Asks each once, and gives `done` its position and its reply as soon as that is there."""
