"""How a number reads, in the terminal, in Markdown and in HTML alike."""

from collections.abc import Sequence
from typing import Protocol


class HasUnit(Protocol):
    """A task. Its unit is `points` for an accuracy, or else a kind of loss."""

    @property
    def unit(self) -> str: ...


def loss_text(loss: float) -> str:
    return f"{loss:.4g}"


def score_text(task: HasUnit | None, score: float | None) -> str:
    """The score of a task that is not known has four digits, like a loss."""
    if score is None:
        return "no score"
    return f"{score:.1f}" if task and task.unit == "points" else loss_text(score)


def delta_text(task: HasUnit, delta: float | None, sign: str = "+") -> str:
    if delta is None:
        return "none"
    return f"{delta + 0.0:{sign}.1f}{' points' if task.unit == 'points' else '%'}"


def change_text(task: HasUnit, delta: float) -> str:
    """In words, because a loss that falls is a gain, which a sign alone would not say."""
    return f"{delta_text(task, abs(delta), '')} {'worse' if delta < 0 else 'better'}"


def interval_text(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else "none"


def file_size_text(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"


def memory_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def seconds_text(seconds: float) -> str:
    """Without the unit, which a table has in its header."""
    return f"{seconds:,.1f}"


def first_few(names: Sequence[str]) -> str:
    """As in "a, b, c and 4 more"."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
