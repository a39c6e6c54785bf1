"""Finding where a row is quoted, by hashes of how its turns begin, so that no text need be kept."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.data.dedupe.minhash import rolling_hashes
from xtrain_dagster.data.row import Row
from xtrain_dagster.data.wording import normalise, said

LETTERS, FEWEST_LETTERS = 32, 8
"""A page cuts a quotation after more than the first. Fewer than the second are found anywhere."""
_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt])")

Opening = tuple[int, int]
"""A number of letters, and their hash."""


def openings_of(row: Row) -> set[Opening]:
    """A short reply is a label, which other rows have too."""
    turns = [
        each for each in (*row.messages, *row.chosen, *row.rejected) if each["role"] != "system"
    ]
    least = [FEWEST_LETTERS if turn["role"] == "user" else LETTERS for turn in turns]
    texts = zip(
        [*map(said, turns), row.text], [*least, LETTERS if turns else FEWEST_LETTERS], strict=True
    )
    starts = (
        letters[:LETTERS] for text, fewest in texts if len(letters := _letters(text)) >= fewest
    )
    return {(len(start), int(rolling_hashes(start, len(start))[0])) for start in starts}


class Quotes:
    def __init__(self, openings: Iterable[Opening]) -> None:
        self.hashes: dict[int, list[int]] = defaultdict(list)
        for length, value in openings:
            self.hashes[length].append(value)

    def are_in(self, text: str) -> bool:
        """However it is escaped for JSON, HTML or Markdown, and in any case."""
        letters = _letters(text)
        return any(
            np.isin(rolling_hashes(letters, length), np.array(values, np.uint64)).any()
            for length, values in self.hashes.items()
        )


def _letters(text: str) -> NDArray[np.uint64]:
    plain = _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if m[1][1:] else " ", html.unescape(text))
    letters = re.sub(r"[\W_]+", "", normalise(plain))
    return np.frombuffer(letters.encode("utf-32-le"), np.uint32).astype(np.uint64)
