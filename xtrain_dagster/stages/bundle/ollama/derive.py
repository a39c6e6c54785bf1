"""Learning a template's layout from what it makes of made-up conversations, and proving it."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date

from xtrain_dagster.stages.bundle.ollama.layout import (
    DATE,
    SYSTEM,
    Layout,
    NoModelfileError,
    Step,
    Trim,
    Turns,
    step_names,
    without_system,
)

Render = Callable[[Turns, str], str]
"""The prompt for these turns, with some Jinja before the template. Empty if it refuses them."""

MARKS_DATES = (
    "{% macro strftime_now(format) %}{{ format.replace('%', '"
    + DATE
    + "') }}{% endmacro %}{{ '' }}"
)
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
ROLES = {"S": "system", "U": "user", "A": "assistant"}
# Conversations by their roles' initials. Each is also tried after a system prompt.
NEEDED = ("U", "UAU", "UAUAUAUAUAU")
OPTIONAL = (("AU", "AUAU", "AUAUAU"), ("UASU", "UASUAU", "UAUASUAUASU"))
TEXTS = (
    "Text {}",
    ' \n\tA "{}" <b> & {{{{ x }}}} \\n é 日本\n\n- two\r\nthree \n',
    "\n\n{}\n",
    "\u3000{}\xa0",
)
_TURN = "\ufdd4"


def derive(render: Render, system_prompt: str | None, *, with_system: bool = True) -> Layout:
    """Raises NoModelfileError unless the layout writes exactly what the template does."""

    def proved(shapes: Sequence[str]) -> Layout:
        shapes = [*shapes, *(f"S{shape}" for shape in shapes if with_system)]
        layout = _learnt(render, shapes)
        for shape in shapes:
            for text in TEXTS:
                turns = conversation(shape, text)
                _prove(render, layout, turns)
                if system_prompt and shape[0] == "S":
                    _prove(render, layout, [turns[0] | {"content": system_prompt}, *turns[1:]])
        return layout

    shapes: tuple[str, ...] = NEEDED
    layout = proved(shapes)
    for more in OPTIONAL:
        with suppress(NoModelfileError):
            layout, shapes = proved(shapes + more), shapes + more
    asked = conversation("U")
    is_dropped = render([{"role": "system", "content": ""}, *asked], "") == render(asked, "")
    return layout.model_copy(update={"drops_empty_system": is_dropped})


def conversation(shape: str, text: str = TEXTS[0]) -> list[dict[str, str]]:
    return [{"role": ROLES[role], "content": text.format(n)} for n, role in enumerate(shape)]


def _learnt(render: Render, shapes: Sequence[str]) -> Layout:
    """Each step is taken from the first conversation that has it. The proof tries the others."""
    steps: dict[str, Step] = {}
    closings = []
    for shape in shapes:
        turns, has_system = conversation(shape, _TURN), shape[0] == "S"
        if has_system:
            turns[0]["content"] = SYSTEM
        *befores, closing = re.split(_TURN, render(turns, MARKS_DATES))
        names = list(step_names(has_system, without_system(turns)[1]))
        if len(befores) != len(names) or SYSTEM in closing:
            raise NoModelfileError(
                f"the chat template refuses, repeats or moves a turn of {_described(turns)}"
            )
        closings.append(closing)
        for place, (name, before) in enumerate(zip(names, befores, strict=True), has_system):
            if name not in steps:
                system_trim = _trim(render, turns, 0) if SYSTEM in before else ("", "")
                trim = _trim(render, turns, place)
                steps[name] = Step(before=before, trim=trim, system_trim=system_trim)
    return Layout(steps=steps, closing=closings[0])


def _trim(render: Render, turns: Turns, place: int) -> Trim:
    plain, own = render(turns, MARKS_DATES), turns[place]

    def is_lost(padded: str) -> bool:
        changed = {**own, "content": padded.format(own["content"])}
        return render([*turns[:place], changed, *turns[place + 1 :]], MARKS_DATES) == plain

    def lost(with_space: str, with_break: str) -> str:
        if is_lost(with_space):
            return WHITE_SPACE
        return "\n" if is_lost(with_break) else ""

    return lost(" {}", "\n{}"), lost("{} ", "{}\n")


def _prove(render: Render, layout: Layout, turns: Turns) -> None:
    day, wanted = date.today(), render(turns, "")
    if wanted in (layout.render(turns, day), layout.render(turns, date.today())):
        return
    if wanted != render(turns, MARKS_DATES):
        raise NoModelfileError(
            "the chat template writes the time in a way that Ollama cannot. Fix the date in "
            "model.chat_template_kwargs (often as date_string)"
        )
    raise NoModelfileError(
        "the chat template rewrites a turn's text, or writes it by its place or content, in "
        + _described(turns)
    )


def _described(turns: Turns) -> str:
    return f"the conversation {', '.join(turn['role'] for turn in turns)}"
