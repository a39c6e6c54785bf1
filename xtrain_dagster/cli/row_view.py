"""A row on the terminal, with its trained part marked."""

from typing import TYPE_CHECKING

from xtrain_dagster.cli.output import console, plain

if TYPE_CHECKING:
    from xtrain_dagster.stages.data.tokens.view import Shown


def print_sequence(
    shown: "Shown", longest_piece: int | None = None, teacher: str | None = None
) -> None:
    from rich.text import Text

    terminal, text = console(), Text()
    coloured = terminal.color_system is not None and not terminal.no_color
    for piece in shown.pieces:
        said = piece.text
        if longest_piece and len(said) > longest_piece:
            said = f"{said[: longest_piece // 2]} … {said[-longest_piece // 2 :]}"
        marked = f"⟦{said}⟧" if piece.trained and not coloured else said
        text.append(plain(marked), "green" if piece.trained else "dim")
    total = sum(piece.tokens for piece in shown.pieces)
    trained = sum(piece.tokens for piece in shown.pieces if piece.trained)
    title = f"{shown.id}  {total:,} tokens, {trained:,} trained  {short(shown.note)}"
    if teacher:
        title = f"{title.strip()}  model-written by {teacher}"
    terminal.print(plain(title.strip()), style="bold")
    terminal.print(text, soft_wrap=True, end="\n\n")


def short(text: str | None) -> str:
    line = " ".join((text or "").replace("\n", " ↵ ").split())
    return line if len(line) <= 240 else f"{line[:160]} … {line[-77:]}"
