"""Where the prompt ends in a preference pair whose two sides are text and repeat it."""

import re
from typing import Any

from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.wording import shared_length

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
# In order of preference: a line's end, a question's, a sentence's, a word's.
_BOUNDARIES = tuple(map(re.compile, (r"\n", r"\?\s|？", r"[.!:]\s|[。！：]", r"\s")))
ECHO_WORDS = 3
"""Both replies may begin with a shorter prompt by chance, as "Hi there" does with "Hi"."""


def without_prompt(chosen: str, rejected: str, prompt: str) -> list[Any]:
    """The two sides as replies alone, or as turns that begin with the prompt that they imply."""
    sides = [chosen, rejected]
    if all((opening := _SPEAKER.match(side)) and opening[1] == "Human" for side in sides):
        return [*map(_transcript, sides)]
    if prompt:
        rests = [side.removeprefix(prompt) for side in sides if side.startswith(prompt)]
        gap = r"\s" if len(prompt.split()) >= ECHO_WORDS else r" *\n"
        repeats = len(rests) == 2 and all(re.match(gap, rest) for rest in rests)
        return [rest.lstrip() for rest in rests] if repeats else sides
    shared = chosen[: shared_length(chosen.rstrip()[:-1], rejected.rstrip()[:-1])]
    for boundary in _BOUNDARIES:
        end = max((found.end() for found in boundary.finditer(shared)), default=0)
        if asked := shared[:end].strip():
            return [[turn("user", asked), turn("assistant", side[end:].lstrip())] for side in sides]
    return sides


def _transcript(text: str) -> list[Message]:
    """Anthropic's form: `Human:` and `Assistant:`, each after a blank line."""
    _, *parts = _SPEAKER.split(text)
    return [
        turn("user" if speaker == "Human" else "assistant", said.strip())
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    ]
