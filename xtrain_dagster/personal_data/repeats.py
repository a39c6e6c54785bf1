"""A value that was found once in a row or a request, where it stands again with no cue."""

import re
from collections import defaultdict
from collections.abc import Iterator

from xtrain_dagster.personal_data.context import UNSPACED, digits_of
from xtrain_dagster.personal_data.plain import PlainText

NUMBERS = ("phone", "card", "ssn", "iban")
"""These are the same however they are grouped. The others must be written alike."""
FEWEST_DIGITS = 7
FEWEST_CHARACTERS = 3
LONGEST_NUMBER = 34

_PIECE = re.compile(r"\[[A-Z_]{2,7}\]|[0-9]+|[A-Za-z]+|\S")
"""No value begins inside one of these. The first is a placeholder."""
_GROUP = re.compile(r"[\s()./_-]{0,3}([0-9]+|[A-Za-z]+)")
_INSIDE_A_WORD = re.compile(
    rf"(?<=[^\W_{UNSPACED}])[^\W_{UNSPACED}]|(?<=[0-9])\.[0-9]|(?<=[0-9]\.)[0-9]"
)


class Repeats:
    """Its time grows with the text alone, however many values it knows."""

    def __init__(self) -> None:
        self._numbers: dict[str, str] = {}
        self._openings: set[str] = set()
        self._texts: dict[str, str] = {}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        """Of `_texts`, by their first piece."""
        self._done: list[str] = []
        self._done_too_early = 0

    def learn(self, written: str, kind: str) -> None:
        value, known = PlainText(written).text.strip(), len(self._numbers) + len(self._texts)
        if kind in NUMBERS:
            for form in _forms(value, kind):
                if FEWEST_DIGITS <= len(form) <= LONGEST_NUMBER:
                    self._numbers.setdefault(form, kind)
                    self._openings.update(form[:end] for end in range(1, len(form) + 1))
        elif len(value) >= FEWEST_CHARACTERS and (first := _PIECE.match(value)):
            self._texts.setdefault(value, kind)
            self._lengths[first[0]].add(len(value))
        if len(self._numbers) + len(self._texts) > known:
            self._done_too_early = len(self._done)

    def note_done(self, text: str) -> None:
        self._done.append(text)

    def were_missed(self) -> bool:
        """Whether a text holds a value that was found only after it. Begins the next round."""
        early, self._done, self._done_too_early = self._done[: self._done_too_early], [], 0
        return any(map(self.find, early))

    def find(self, written: str) -> list[tuple[int, int, str]]:
        if not self._numbers and not self._texts:
            return []
        plain, found, done = PlainText(written), [], 0
        for piece in _PIECE.finditer(text := plain.text):
            if piece[0].lower() not in self._openings and piece[0] not in self._lengths:
                continue
            if (start := piece.start()) >= done and (ends := [*self._ends(text, piece)]):
                end, kind = max(ends)
                if start > done and text[start - 1] == "(" and ")" in text[start:end]:
                    start -= 1
                found.append((*plain.as_written(start, done := end), kind))
        return found

    def _ends(self, text: str, piece: re.Match[str]) -> Iterator[tuple[int, str]]:
        start, end, number = *piece.span(), piece[0].lower()
        while number in self._openings:
            if number in self._numbers:
                yield end, self._numbers[number]
            if not (group := _GROUP.match(text, end)):
                break
            end, number = group.end(), number + group[1].lower()
        for end in (start + length for length in self._lengths.get(piece[0], ())):
            is_whole = not any(_INSIDE_A_WORD.match(text, at) for at in (start, end))
            if is_whole and end <= len(text) and (kind := self._texts.get(text[start:end])):
                yield end, kind


def _forms(value: str, kind: str) -> list[str]:
    """A phone number is also written without its extension, or with or without its country."""
    whole = re.sub(r"[^0-9a-z]", "", value.lower())
    if kind != "phone":
        return [whole]
    digits = digits_of(re.split(r"[A-Za-z#]", value.replace("(0)", ""))[0])
    has_country = value.lstrip("(").startswith(("+", "00"))
    digits = digits.lstrip("0")
    most_dropped = 3 if has_country else int(len(digits) == 11 and digits[0] == "1")
    national = [digits[dropped:] for dropped in range(most_dropped + 1)]
    return [whole, *(start + each for each in national for start in ("", "0", "1"))]
