"""Printing. Results go to standard output, all else to standard error, and text stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer

from xtrain_dagster.base.errors import XtrainError

if TYPE_CHECKING:
    from rich.console import Console


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 1000  # A file or a pipe has no edge to wrap at.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def plain(text: object) -> str:
    """Without the control characters by which a row could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text))


def print_lines(*lines: str) -> None:
    print(plain("\n".join(lines)), flush=True)


def say(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def say_each(label: str, messages: Iterable[str]) -> None:
    for message in messages:
        say(f"{label}: {message}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(plain, row))
    terminal = console()
    with terminal.capture() as drawn:
        terminal.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def report_error(error: XtrainError, *, as_json: bool) -> int:
    """Gives the exit code."""
    say(f"error: {error}")
    if as_json:
        print_failure(error.exit_code, str(error))
    return error.exit_code


def print_failure(exit_code: int, message: str) -> None:
    print_json({"ok": False, "exit_code": exit_code, "error": message, "stages": {}})


def finish(facts: dict[str, object], errors: Sequence[XtrainError], as_json: bool) -> None:
    """End a command that has results to show even if a part of it failed."""
    code, text = errors[0].exit_code if errors else 0, "\n".join(map(str, errors))
    if as_json:
        print_json({"ok": not errors, "exit_code": code, "error": text or None, **facts})
    if errors:
        sys.stdout.flush()
        say(f"error: {text}")
    raise typer.Exit(code)
