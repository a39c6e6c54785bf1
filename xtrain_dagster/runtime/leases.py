"""Whole cards, leased across processes in the order that they were asked for.

A card is a file, and is in use while any process holds a shared lock on it. A place in the queue
is a file too. The kernel frees a lock when its holder dies, so nothing is ever left to clean up.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.record import Stored
from xtrain_dagster.runtime.cards.card import Card, showing

LOCKS = "XTRAIN_GPU_LOCKS"
LEASE = "XTRAIN_LEASE"
QUEUE_LOCK = "desk"
"""The file that is locked while a process joins the queue or takes cards."""
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Wish:
    cards: Sequence[Card]
    """Those that would do, the most wanted first."""
    count: int
    purpose: str
    lasting: bool = False
    """A server keeps its cards until it is stopped."""


class Note(Stored):
    """In the file of a card or of a place in the queue. It counts only while that is locked."""

    purpose: str
    pid: int
    lasting: bool
    cards: list[str]
    count: int


@contextmanager
def leased(wish: Wish, minutes: float, log: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Gives the variables for the processes that are to use the cards."""
    folder, began = _folder(), time.monotonic()
    names = [card.name for card in wish.cards]
    note = Note(
        purpose=wish.purpose, pid=os.getpid(), lasting=wish.lasting, cards=names, count=wish.count
    )
    wanted = f"{wish.count} × {wish.cards[0].device.name}"
    with ExitStack() as held:
        with ExitStack() as queued:
            with _holding(folder / QUEUE_LOCK, fcntl.LOCK_EX):
                last = max((int(path.stem) for path in folder.glob("*.turn")), default=0)
                turn = folder / f"{last + 1:012}.turn"
                queued.enter_context(_holding(turn, fcntl.LOCK_SH, note))
            said = None
            while True:
                with _holding(folder / QUEUE_LOCK, fcntl.LOCK_EX):
                    free, obstacle = _free_for(turn, wish.cards)
                    if len(free) >= wish.count:
                        paths = [folder / f"{card.name}.card" for card in free[: wish.count]]
                        for path in paths:
                            held.enter_context(_holding(path, fcntl.LOCK_SH, note))
                        break
                if time.monotonic() - began >= minutes * 60:
                    limit = "--wait-minutes" if wish.lasting else "hardware.wait_minutes"
                    raise TransientError(
                        f"{wanted} did not come free in {minutes:g} minutes: {obstacle}. Raise "
                        f"{limit}, or set XTRAIN_GPUS to give training and serving their own cards."
                    )
                if obstacle != said:
                    log(f"Waiting for {wanted}: {obstacle}.")
                    said = obstacle
                time.sleep(POLL_SECONDS)
        if said:
            log(f"Got {wanted} after {time.monotonic() - began:.0f} s.")
        yield showing(free[: wish.count]) | {LEASE: json.dumps([str(path) for path in paths])}


@contextmanager
def sharing_the_lease() -> Iterator[None]:
    """For a worker. It outlives a killed run by seconds, and its cards are not free until then."""
    with ExitStack() as held:
        for path in json.loads(os.environ.get(LEASE, "[]")):
            held.enter_context(_holding(Path(path), fcntl.LOCK_SH))
        yield


def _free_for(turn: Path, cards: Sequence[Card]) -> tuple[list[Card], str]:
    """The cards that are neither held nor owed to an earlier turn, and who has the others."""
    folder, ahead = turn.parent, []
    holders = {path.stem: note for path in folder.glob("*.card") if (note := _holder(path))}
    for path in sorted(folder.glob("*.turn")):
        if path >= turn:
            break
        if (note := _holder(path)) is None:
            path.unlink()
            continue
        servers = sum(holders[name].lasting for name in note.cards if name in holders)
        # One that waits for a server's cards may wait for ever, so it holds nobody up.
        if len(note.cards) - servers >= note.count:
            ahead.append(note)
    names = {card.name for card in cards}
    ahead = [note for note in ahead if names & set(note.cards)]
    taken = {*holders, *(name for note in ahead for name in note.cards)}
    users = sorted({f"{n.purpose} (pid {n.pid})" for name, n in holders.items() if name in names})
    reasons = []
    if users:
        reasons.append(f"in use by {', '.join(users)}")
    if ahead:
        reasons.append(f"{len(ahead)} ahead in the queue")
    return [card for card in cards if card.name not in taken], "; ".join(reasons)


def _holder(path: Path) -> Note | None:
    with path.open("a", encoding="utf-8") as file:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return None
        try:
            return Note.read(path)
        except ValueError:  # The disk was full.
            return Note(purpose="another run", pid=0, lasting=False, cards=[], count=0)


@contextmanager
def _holding(path: Path, mode: int, note: Note | None = None) -> Iterator[None]:
    """The file is opened for reading too, which a shared lock needs on NFS."""
    with path.open("a+", encoding="utf-8") as file:
        fcntl.flock(file, mode)
        if note:  # Not by replacing the file, which would leave the lock on the old one.
            path.write_text(note.as_text(), encoding="utf-8")
        yield


def _folder() -> Path:
    """Not under XTRAIN_HOME: two projects on one machine have the same cards."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.path.expanduser(os.environ.get(LOCKS) or f"{cache}/xtrain/cards")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / QUEUE_LOCK).open("a", encoding="utf-8").close()
    except OSError as error:
        raise UsageError(
            f"Cards are leased through files in {folder}, which cannot be written "
            f"({error.strerror}). Set {LOCKS} to a folder that every xtrain on this machine shares."
        ) from None
    return folder
