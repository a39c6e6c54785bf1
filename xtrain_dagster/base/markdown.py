"""Markdown for the assets' pages, in which users' text stays text."""

import base64
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def escape(value: object, limit: int = 300) -> str:
    text = " ".join(str(value).split())
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    as_text: Callable[[object], str] = escape,
) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(map(as_text, cells)) + " |"

    return "\n".join([line(header), "|" + " --- |" * len(header), *map(line, rows)])


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def image(figure: "Figure", title: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90, bbox_inches="tight")
    return f"![{escape(title)}](data:image/png;base64,{base64.b64encode(png.getvalue()).decode()})"
