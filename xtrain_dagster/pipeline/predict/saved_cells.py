"""Telling what a person changed in a cell from what a spreadsheet did to it, by hashes alone."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Literal, NamedTuple

from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data.readers.escapes import is_formula, with_line_feeds
from xtrain_dagster.stages.data.wording import fingerprint

TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar"), True) | dict.fromkeys(
    ("false", "falsch", "faux", "falso", "onwaar"), False
)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]{{0,6}}+"
DAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}+"
VALUE = re.compile(
    rf"(?=.*[0-9])(?:[0-9 .,/:()%$€£+-]|{MONTH}|[ap]m|e(?=[+-]?[0-9])|^{DAY}|(?<=[0-9])[tz])+"
)
NUMBER = re.compile(r"([+-]?)([$€£]?) ?([0-9][0-9.,]*|\.[0-9]+) ?([%€]?)")
THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!|N/A|#{3,})|Err:[0-9]{3}")
PARTS = "parts"
"""It begins the value of a date or a time, whose order each country has its own way."""
LONGEST_VALUE, KEPT_DIGITS = 40, 10

TextKind = Literal["ascii", "other", "number", "fragile", "formula"]
"""`fragile`: a spreadsheet may turn it into any number or date, or round it.
`formula`: it may turn it into any text."""
Change = Literal["same", "saved", "edited", "unclear"]
"""`saved`: it differs just as a spreadsheet would have made it differ."""


class Cell(NamedTuple):
    text: str
    may_be_converted: bool = False
    """It is a number, a date or a truth value, or lies in a CSV, where it may have been one."""
    may_lack_characters: bool = False
    """Its file is not known to be Unicode."""


class Imprint(NamedTuple):
    """What is kept of a text."""

    exact: int
    saved: int
    kind: TextKind


def imprint_of(text: str) -> Imprint:
    text = tidied(text)
    saved = value_of(text) or _blurred(text.encode("cp1252", "replace").decode("cp1252"))
    hashes = fingerprint(text), fingerprint(saved)
    if _number(text):
        return Imprint(*hashes, "number")
    if text.startswith("="):
        return Imprint(*hashes, "formula")
    if _is_value(text) or (is_formula(text) and text.isascii()):
        return Imprint(*hashes, "fragile")
    return Imprint(*hashes, "ascii" if text.isascii() else "other")


def change_in(cell: Cell, was: Imprint) -> Change:
    text = tidied(cell.text)
    if fingerprint(text) == was.exact:
        return "same"
    value = value_of(text) if cell.may_be_converted else None
    if fingerprint(value or _blurred(_recoded(text))) == was.saved:
        return "saved" if re.search(r"\w", text) else "unclear"
    if ERROR.fullmatch(text) or (was.kind == "other" and cell.may_lack_characters):
        return "unclear"
    if was.kind == "formula" and (cell.may_lack_characters or not text.startswith("=")):
        return "unclear"
    if value and (was.kind == "fragile" or (was.kind == "number" and not _number(text))):
        return "unclear"
    return "edited"


def tidied(text: str) -> str:
    """Without the apostrophe that guards a formula, which Excel shows and may save."""
    bare = text.lstrip("'")
    return plain_answer(with_line_feeds(bare if is_formula(bare) else text))


def value_of(text: str) -> str | None:
    """The same for all the ways in which a spreadsheet writes one number, date or truth value."""
    if text.casefold() in TRUTH:
        return f"truth {TRUTH[text.casefold()]}"
    if not _is_value(text):
        return None
    return _number(text) or f"{PARTS} {sorted(date_parts(text))}"


def is_date(text: str) -> bool:
    """Or a time."""
    return (value_of(text) or "").startswith(PARTS)


def date_parts(text: str) -> list[int]:
    """Its numbers and its month, with a year in two digits, and without the zeros of a time."""
    found = re.findall(rf"[0-9]+|{MONTH}", text.casefold()) if _is_value(text) else []
    parts = (int(each) if each.isdecimal() else MONTHS.index(each[:3]) + 1 for each in found)
    return [part % 100 if 1900 <= part < 2100 else part for part in parts if part]


def _is_value(text: str) -> bool:
    return len(text) <= LONGEST_VALUE and VALUE.fullmatch(text.casefold()) is not None


def _number(text: str) -> str | None:
    if len(text) > LONGEST_VALUE or not (found := NUMBER.fullmatch(text)):
        return None
    sign, currency, digits, unit = found.groups()
    digits = digits.replace(",", "" if THOUSANDS.fullmatch(digits) else ".")
    if digits.count(".") > 1 or len(digits.replace(".", "").lstrip("0")) > KEPT_DIGITS:
        return None
    return f"number {Decimal(sign + digits).normalize():f}{currency}{unit}"


def _blurred(text: str) -> str:
    """An emoji becomes one question mark or two, and an editor may trim the ends of lines."""
    return re.sub(r"\?+", "?", "\n".join(line.rstrip(" \t") for line in text.split("\n")))


def _recoded(text: str) -> str:
    """Undoes reading UTF-8 as Windows-1252."""
    with suppress(UnicodeError):
        return text.encode("cp1252").decode().encode("cp1252", "replace").decode("cp1252")
    return text
