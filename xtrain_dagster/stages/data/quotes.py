"""Finding a row's text in other text, by hashes, so that none of it need be kept."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.stages.data.dedupe.minhash import code_points, rolling_hashes
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.wording import fingerprint, normalise, said, shared_length

LETTERS, FEWEST_LETTERS = 32, 8
"""A page cuts a quotation after more than the first. Fewer than the second are found anywhere."""
PASSAGE_LETTERS = 24
COMMON_ROWS = 10
"""What more rows than this have is a template, and tells nothing of one of them."""
_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt])")

Opening = tuple[int, int]
"""A number of letters, and their hash."""
Passage = tuple[int, int, int]
"""A whole prompt or document: a hash of how it begins, its number of letters, and their hash."""


def openings_of(row: Row, others: Sequence[str] = ()) -> set[Opening]:
    """Where each turn begins, or stops being like the `others`, which `turns_of` gives.

    A short reply is a label, which other rows have too.
    """
    openings = set()
    for text, is_asked in turns_of(row):
        shared = sorted((shared_length(text, other) for other in others), reverse=True)
        template = shared[COMMON_ROWS] if len(shared) > COMMON_ROWS else 0
        start = text[template if template >= LETTERS - FEWEST_LETTERS else 0 :][:LETTERS]
        if len(start) >= (FEWEST_LETTERS if is_asked else LETTERS):
            openings.add((len(start), _hash(start)))
    return openings


def passages_of(row: Row) -> set[Passage]:
    asked = (text for text, is_asked in turns_of(row) if is_asked and len(text) >= PASSAGE_LETTERS)
    return {*map(_passage, asked)}


def sentences_of(row: Row) -> set[Passage]:
    """Of a text. They stay the same wherever its document is cut."""
    sentences = map(letters_of, re.split(r"[.!?…؟।。！？]", row.text))
    return {_passage(each) for each in sentences if len(each) >= PASSAGE_LETTERS}


def turns_of(row: Row) -> Iterator[tuple[str, bool]]:
    """The letters of each, and whether it is a question or a document, and not a reply."""
    for turn in (*row.messages, *row.chosen, *row.rejected):
        if turn["role"] != "system":
            yield letters_of(said(turn)), turn["role"] == "user"
    if row.text:
        yield letters_of(row.text), not row.messages


def holders(texts: Sequence[str], passages: Iterable[Passage]) -> Iterator[tuple[int, Passage]]:
    """The number of each text that holds a passage whole, and that passage."""
    by_start: dict[int, list[Passage]] = defaultdict(list)
    for passage in passages:
        by_start[passage[0]].append(passage)
    parts = [letters_of(text) for text in texts] if by_start else []
    ends, whole = np.cumsum([len(part) + 1 for part in parts]), " ".join(parts)
    hashes = rolling_hashes(code_points(whole), PASSAGE_LETTERS)
    for at in np.flatnonzero(np.isin(hashes, _array(by_start))).tolist():
        for passage in by_start[int(hashes[at])]:
            if fingerprint(whole[at : at + passage[1]]) == passage[2]:
                yield int(ends.searchsorted(at, "right")), passage


class Quotes:
    def __init__(self, openings: Iterable[Opening]) -> None:
        self.hashes: dict[int, list[int]] = defaultdict(list)
        for length, value in openings:
            self.hashes[length].append(value)

    def are_in(self, text: str) -> bool:
        letters = code_points(letters_of(text))
        return any(
            np.isin(rolling_hashes(letters, length), _array(values)).any()
            for length, values in self.hashes.items()
        )


def letters_of(text: str) -> str:
    """The same however it is escaped for JSON, HTML or Markdown, and in any case."""
    plain = _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if m[1][1:] else " ", html.unescape(text))
    return re.sub(r"[\W_]+", "", normalise(plain))


def _passage(letters: str) -> Passage:
    return _hash(letters[:PASSAGE_LETTERS]), len(letters), fingerprint(letters)


def _hash(letters: str) -> int:
    return int(rolling_hashes(code_points(letters), len(letters))[0])


def _array(hashes: Iterable[int]) -> NDArray[np.uint64]:
    return np.array([*hashes], np.uint64)
