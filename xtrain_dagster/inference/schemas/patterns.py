"""A string's `pattern` or `format`, as a pattern that every engine reads alike.

llama.cpp matches a pattern against the text between the quotes, escapes and all, and takes any
string for one that it cannot read. So only its small syntax is written, and no character is let
through that JSON would have to escape.
"""

import re

MOST_REPEATS = 1000
"""llama.cpp writes a rule for each repetition, and gives up on a bound of 2,000."""
_ESCAPED_IN_JSON = r"\x00-\x1F\x22\x5C\x7F"
_CLASSES = {"d": "0-9", "w": r"A-Za-z0-9\x5F", "s": r"\x20"}
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.|."
_PIECE = re.compile(
    r"(?P<set>\[(?:\\.|[^\]\\])+\])|(?P<group>\(\?:|\((?!\?)|[)|])"
    rf"|(?P<repeat>[*+?]|\{{\d+(?:,\d*)?\}})\??|{_CHARACTER}",
    re.S,
)
_MEMBER = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.S)

_LEAP_YEAR = r"(\d{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "email": r"^[\w%+'-]+(\.[\w%+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$",
}


class PatternError(ValueError):
    pass


def held_pattern(pattern: str) -> str:
    """It matches no string that `pattern` does not."""
    if not (pattern.startswith("^") and pattern.endswith("$")):
        raise PatternError("begin it with ^ and end it with $")
    pieces, depth, is_split = [], 0, False
    for piece in _PIECE.finditer(pattern[1:-1]):
        if group := piece["group"]:
            depth += {"(": 1, ")": -1, "|": 0}[group[0]]
            is_split = is_split or (group == "|" and depth == 0)
            pieces.append(group[0])
        elif repeat := piece["repeat"]:
            if any(int(count) > MOST_REPEATS for count in re.findall(r"\d+", repeat)):
                raise PatternError(f"it may repeat a part up to {MOST_REPEATS:,} times")
            if not pieces or pieces[-1][-1] in "(|*+?}":
                raise PatternError(f"{repeat} follows nothing that can be repeated")
            pieces.append(repeat)
        else:
            pieces.append(_set(piece[0][1:-1]) if piece["set"] else _single(piece[0]))
    body = "".join(pieces)
    return f"^({body})$" if is_split else f"^{body}$"


def _single(text: str) -> str:
    if text == ".":
        return _set("^")
    if text in ("^", "$"):
        raise PatternError("^ and $ may only begin and end it: write ^(a|b)$")
    if text == "(":
        raise PatternError("a group that begins with (? cannot be held to, but for (?:")
    if text in (r"\D", r"\W", r"\S"):
        return _set("^" + text.lower())
    # llama.cpp repeats only the last byte of a bare character.
    return text if text.isascii() and text.isalnum() else _set(text)


def _set(members: str) -> str:
    excludes = members.startswith("^")
    written = ""
    for first, last in _MEMBER.findall(members.removeprefix("^").removeprefix(_ESCAPED_IN_JSON)):
        if first[0] == "\\" and first[1:] in _CLASSES:
            written += _CLASSES[first[1]] + (_range("-", "", excludes) if last else "")
            written += _range(last, "", excludes) if last else ""
        else:
            written += _range(first, last, excludes)
    if excludes:
        return f"[^{_ESCAPED_IN_JSON}{written}]"
    if not written:
        raise PatternError("it cannot ask for a quote, a backslash or a control character")
    return f"[{written}]"


def _range(first: str, last: str, excludes: bool) -> str:
    low, high = _code(first), _code(last or first)
    plain = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7E), (0x80, 0x10FFFF)]
    spans = [(low, high)] if excludes else [(max(low, a), min(high, b)) for a, b in plain]
    return "".join(_spelt(a) if a == b else f"{_spelt(a)}-{_spelt(b)}" for a, b in spans if a <= b)


def _code(text: str) -> int:
    if len(text) == 1:
        return ord(text)
    if len(text) > 2:
        return int(text[2:], 16)
    if text[1] in "nrt":
        return ord({"n": "\n", "r": "\r", "t": "\t"}[text[1]])
    if text[1].isalnum():
        raise PatternError(f"{text} cannot be held to. List the characters, as in [A-Z]")
    return ord(text[1])


def _spelt(code: int) -> str:
    character = chr(code)
    return f"\\x{code:02X}" if character.isascii() and not character.isalnum() else character
