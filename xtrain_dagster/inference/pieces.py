"""An answer as it is written: in pieces of content, of reasoning and of tool calls."""

from typing import Literal, NamedTuple


class Logprob(NamedTuple):
    token: bytes
    logprob: float
    top: tuple[tuple[bytes, float], ...] = ()
    """The likeliest tokens in its place."""

    @property
    def text(self) -> str:
        return self.token.decode(errors="replace")


class Piece(NamedTuple):
    kind: Literal["content", "reasoning", "call"]
    text: str
    """Of a call, which comes whole, its arguments as JSON."""
    logprobs: tuple[Logprob, ...] = ()
    function: str = ""


class Ending(NamedTuple):
    is_cut: bool
    """Whether a limit on its tokens ended the answer."""
    prompt_tokens: int
    answer_tokens: int
