"""A registry's `state.json` and its `live` link, which must agree through any kill."""

from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import StageError, UsageError, cause_of
from xtrain_dagster.releases.history import State

STATE = "state.json"
READINGS = 3


class LostStateError(StageError):
    """Nothing says which of the releases is live."""


def folder_name(number: int) -> str:
    return f"{number:04d}"


def live_number(root: Path) -> int | None:
    try:
        return State.read(root / STATE).live
    except (OSError, ValueError, UsageError):
        return None


def read_state(root: Path) -> State:
    path = root / STATE
    for _ in range(READINGS):  # Another process may be between two of its steps.
        numbers = folder_numbers(root)
        linked, coming = linked_number(root, "live"), linked_number(root, ".live")
        try:
            state = State.read(path) if path.exists() or numbers else State()
        except (OSError, ValueError) as error:
            problem = f"is damaged ({cause_of(error)})" if path.exists() else "is gone"
            continue
        # A killed run may leave one folder that the state does not count, or a link that has
        # yet to take the place of the old one.
        is_counted = max(numbers, default=0) <= state.latest + 1
        is_linked = linked is None or state.live in (linked, coming)
        if is_counted and is_linked and bool(state.live) == bool(state.latest):
            return state
        problem = "does not agree with the releases and the link beside it"
    raise LostStateError(
        f"{path} {problem}, so nothing says which release is live. Name it: "
        f"xtrain rollback {root.name} --to {linked or 'NUMBER'}"
    )


def folder_numbers(root: Path) -> list[int]:
    return [int(path.name) for path in root.glob("[0-9]*") if path.name.isdecimal()]


def linked_number(root: Path, link: str) -> int | None:
    with suppress(OSError, ValueError):
        return int((root / link).readlink().name)
    return None


def write_state(root: Path, state: State) -> None:
    """`live` is a link for servers that mount the folder, and a check on the state."""
    if (coming := linked_number(root, ".live")) and coming == live_number(root):
        (root / ".live").replace(root / "live")  # What a killed run left undone.
    _prepare_link(root, state)
    state.write(root / STATE)
    finish_link(root, state)


def _prepare_link(root: Path, state: State) -> None:
    if state.live and linked_number(root, ".live") != state.live:
        (link := root / ".live").unlink(missing_ok=True)
        link.symlink_to(folder_name(state.live))


def finish_link(root: Path, state: State) -> None:
    _prepare_link(root, state)
    if state.live:
        (root / ".live").replace(root / "live")
