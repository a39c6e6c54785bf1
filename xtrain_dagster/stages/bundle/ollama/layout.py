"""A chat template as the text that stands between turns, which Go can write as well as Jinja."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any

from xtrain_dagster.base.record import Record

Turns = Sequence[Mapping[str, Any]]
Trim = tuple[str, str]
"""The characters that a text loses at its beginning, and at its end."""

# Unicode noncharacters, which no template holds.
SYSTEM = "\ufdd2"
"""In a step, where the system prompt goes."""
DATE = "\ufdd3"
"""In a step, before a letter of strftime's."""
PLACEHOLDER = re.compile(f"({SYSTEM}|{DATE}[YymdbB])")
START = "start"
OWN_PROMPTS = ("gemma4", "laguna", "nemotron_h")
"""How the architectures' names begin for which Ollama uses code of its own, and no TEMPLATE."""


class NoModelfileError(Exception):
    """Ollama cannot ask this model as the gate does. The text says why."""


def require_template_use(architecture: str) -> None:
    """By its name in transformers or in a GGUF file."""
    if architecture.startswith(OWN_PROMPTS):
        raise NoModelfileError(
            f"Ollama ignores the template of a {architecture} model, and writes prompts of its own"
        )


class Step(Record):
    """How one turn is written."""

    before: str
    trim: Trim = ("", "")
    system_trim: Trim = ("", "")


class Layout(Record):
    steps: dict[str, Step]
    """By `step_name`. A conversation that needs another is refused."""
    closing: str
    """After the user's last text."""
    drops_empty_system: bool = False

    @property
    def skips_opening_reply(self) -> bool:
        """Ollama shortens a long conversation turn by turn, so it may begin with the assistant."""
        return step_name(False, START, "assistant", False) not in self.steps

    def render(self, turns: Turns, today: date) -> str:
        """Raises KeyError for a conversation that it has no step for."""
        system, turns = without_system(turns)
        if self.drops_empty_system:
            system = system or None
        if self.skips_opening_reply and turns[0]["role"] == "assistant":
            turns = turns[1:]

        def filled(step: Step) -> str:
            def value(found: re.Match[str]) -> str:
                if found[0] == SYSTEM:
                    return _trimmed(system or "", step.system_trim)
                return today.strftime(f"%{found[0][1]}")

            return PLACEHOLDER.sub(value, step.before)

        pieces = []
        for name, turn in zip(step_names(system is not None, turns), turns, strict=True):
            pieces += [filled(self.steps[name]), _trimmed(turn["content"], self.steps[name].trim)]
        return "".join([*pieces, filled(Step(before=self.closing))])

    def after(self, opening: str) -> "Layout":
        """Without the text with which every prompt begins."""
        steps = dict(self.steps)
        for name, step in self.steps.items():
            if f"{START}>" in name:
                if not step.before.startswith(opening):
                    raise NoModelfileError(
                        f"Ollama would put {opening} before each prompt, and the chat template "
                        "does not"
                    )
                steps[name] = step.model_copy(update={"before": step.before.removeprefix(opening)})
        return self.model_copy(update={"steps": steps})


def step_name(has_system: bool, previous: str, role: str, is_last: bool) -> str:
    return f"{'system: ' if has_system else ''}{previous}>{role}{' last' if is_last else ''}"


def step_names(has_system: bool, turns: Turns) -> Iterator[str]:
    """Of the turns after the system prompt."""
    previous = START
    for number, turn in enumerate(turns, 1):
        yield step_name(has_system, previous, turn["role"], number == len(turns))
        previous = turn["role"]


def without_system(turns: Turns) -> tuple[str | None, Turns]:
    return (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else (None, turns)


def _trimmed(text: str, trim: Trim) -> str:
    return text.lstrip(trim[0]).rstrip(trim[1])
