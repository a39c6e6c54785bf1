"""What the home remembers of each excluded row: hashes that outlast its id, and no text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.stages.data.dedupe.minhash import PERMUTATIONS
from xtrain_dagster.stages.data.quotes import COMMON_ROWS, Opening, Passage
from xtrain_dagster.stages.data.wording import fingerprint

SIMILARITY = 0.8
COMMON_SHARE = 0.05
FEWEST_TELLING = 8
ANY_ANSWER = fingerprint("")
"""Beside a prompt's hash, it excludes that prompt whoever answers it, and however."""

Signatures = NDArray[np.uint16]


class Excluded(Stored):
    """The rows that one entry of a list has been seen to name."""

    FORMAT = 2

    ids: frozenset[str] = frozenset()
    exchanges: frozenset[tuple[int, int]] = frozenset()
    """Hashes of a prompt and its reply, before and after `data.transform`."""
    signatures: frozenset[tuple[int, ...]] = frozenset()
    passages: frozenset[Passage] = frozenset()
    openings: frozenset[Opening] = frozenset()
    """Those of their near copies too."""
    copies: frozenset[str] = frozenset()
    """The ids of prompts and passages that are like them, or to which a teacher gave such a row."""
    questions: frozenset[int] = frozenset()
    """Hashes of written questions, each of which shares a stored reply with its siblings."""
    sentences: frozenset[Passage] = frozenset()
    """Those of a document's passage, by which it is known when the document is cut anew."""

    def __or__(self, other: "Excluded") -> "Excluded":
        return Excluded(**{name: value | getattr(other, name) for name, value in self})


@dataclass
class Exclusions:
    home: Home
    known: dict[str, Excluded]
    """By entry."""
    recipe: str

    @classmethod
    def of(cls, home: Home, recipe: str, entries: Iterable[str]) -> "Exclusions":
        exclusions = cls(home, {}, recipe)
        for entry in entries:
            path = exclusions._file(entry)
            try:
                exclusions.known[entry] = Excluded.read(path) if path.exists() else Excluded()
            except ValueError as error:
                raise StageError(
                    f"{path} is damaged ({cause_of(error)}), and an excluded row could come back. "
                    "Restore it, or delete it and run with --force source_rows."
                ) from None
        return exclusions

    def learn(self, entry: str, more: Excluded, *, keep: bool = True) -> None:
        if (known := self.known[entry] | more) != self.known[entry]:
            self.known[entry] = known
            if keep:
                known.write(self._file(entry))

    def by_id(self) -> dict[str, str]:
        """An entry may itself be a row's id."""
        return {each: entry for entry, known in self.known.items() for each in (entry, *known.ids)}

    def by_copy(self) -> dict[str, str]:
        return {each: entry for entry, known in self.known.items() for each in known.copies}

    def by_exchange(self) -> dict[tuple[int, int], str]:
        """An entry may itself be such a pair, as `lasting_id` writes it."""
        own = {(int(e[:16], 16), int(e[16:], 16)): e for e in self.known if is_id(e)}
        return own | {pair: e for e, each in self.known.items() for pair in each.exchanges}

    def prompts(self) -> set[int]:
        """Their hashes. Half of a row's id may pass for one, but is none if it is too large."""
        return {prompt for prompt, _ in self.by_exchange() if prompt < 2**63}

    def by_passage(self) -> dict[Passage, str]:
        return {passage: entry for entry, each in self.known.items() for passage in each.passages}

    def near_copies(self, signed: Signatures) -> Iterator[tuple[int, str]]:
        """The number of each such row, and the entry that it is like.

        Where both signatures hold a value that many rows have, that comes from a template.
        """
        theirs = [(e, np.array(s, np.uint16)) for e, k in self.known.items() for s in k.signatures]
        if not theirs or not len(signed):
            return
        is_common = np.zeros((PERMUTATIONS, 1 << 16), bool)
        for at in range(PERMUTATIONS):
            counts = np.bincount(signed[:, at], minlength=1 << 16)
            is_common[at] = counts > max(COMMON_ROWS, COMMON_SHARE * len(signed))
        places = np.arange(PERMUTATIONS)
        for entry, signature in theirs:
            own = ~is_common[places, signature]
            if own.sum() < FEWEST_TELLING:
                continue
            agreeing = (signed[:, own] == signature[own]).sum(axis=1)
            for row in np.flatnonzero(agreeing >= SIMILARITY * own.sum()).tolist():
                telling = own | ~is_common[places, signed[row]]
                if agreeing[row] >= SIMILARITY * telling.sum():
                    yield row, entry

    def _file(self, entry: str) -> Path:
        """A value of `data.id_column` means something in its own recipe only."""
        name = hash_value([entry, None if is_id(entry) else self.recipe])[:32]
        return self.home.root / "excluded" / f"{name}.json"


def is_id(entry: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", entry) is not None


def lasting_id(prompt: int, answer: int) -> str:
    """Unlike a row's id, it holds under any system prompt and transform, and in any home."""
    return f"{prompt:016x}{answer:016x}"
