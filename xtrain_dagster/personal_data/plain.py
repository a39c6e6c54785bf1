"""A text with its escapes and look-alike characters as plain ASCII, and the way back."""

import re
import unicodedata
from bisect import bisect_right
from functools import lru_cache
from html import unescape

Span = tuple[int, int]

# Of a URL's escapes only punctuation is read, since the `%41` of `100%41.5` is none.
_WRITTEN_OTHERWISE = re.compile(
    r"[\\%&\[(\u00a0\u00ad\u0660-\u0669\u06f0-\u06f9\u0966-\u096f\u09e6-\u09ef\u0e50-\u0e59"
    r"\u2000-\u2015\u202a-\u202f\u2060\u2066-\u2069\u2212\u3000\ufeff\uff01-\uff5e]"
    r"(?:(?<=\\)(?:u[0-9a-fA-F]{4}|[nrt\\/\"_.@+-])"
    r"|(?<=%)(?:0[9aAdD]|2[0-9a-fA-F]|3[a-fA-F]|40|[57][b-dB-D])"
    r"|(?<=&)(?:#[0-9]{2,5}|#x[0-9a-fA-F]{2,4}|nbsp|commat|quot|lt|gt|amp);"
    r"|(?<=[\[(])(?i:at|dot)[\])]"
    r"|(?<![\\%&\[(]))"
)
_SPACED_WORD = re.compile(r" [\[(](?i:at|dot)[\])] ")
_EITHER = re.compile(f"{_SPACED_WORD.pattern}|{_WRITTEN_OTHERWISE.pattern}")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


class PlainText:
    def __init__(self, written: str) -> None:
        self._places, self._shifts = [0], [0]
        """From each of these places in `text` on, `written` is ahead by as many characters."""
        pattern = _EITHER if _SPACED_WORD.search(written) else _WRITTEN_OTHERWISE
        self.text = pattern.sub(self._replace, written)

    def as_written(self, start: int, end: int) -> Span:
        return self._place(start), self._place(end)

    def _place(self, place: int) -> int:
        return place + self._shifts[bisect_right(self._places, place) - 1]

    def _replace(self, match: re.Match[str]) -> str:
        plain = _plain(match[0])
        if lost := len(match[0]) - len(plain):
            self._shifts.append(self._shifts[-1] + lost)
            self._places.append(match.end() - self._shifts[-1])
        return plain


@lru_cache(maxsize=1024)
def _plain(written: str) -> str:
    """One character, or none for one that cannot be seen."""
    if written.startswith("\\u"):
        character = chr(int(written[2:], 16))
    elif written.startswith("\\"):
        character = _CONTROLS.get(written[1], written[1])
    elif written.startswith("%"):
        character = chr(int(written[1:], 16))
    elif written.startswith("&"):
        character = unescape(written)[:1] or " "
    elif len(written) > 1:
        character = "." if "dot" in written.lower() else "@"
    else:
        character = written
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Pd" or character == "\u2212":
        return "-"
    if "\uff01" <= character <= "\uff5e":
        return unicodedata.normalize("NFKC", character)
    return {"Cf": "", "Zs": " "}.get(category, character)
