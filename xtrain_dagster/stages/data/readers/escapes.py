"""How a file of predictions keeps text as text in a spreadsheet, and how it is read back."""

import re
from collections.abc import Iterable

FORMULA_SIGNS = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
"""A spreadsheet computes a cell that begins with one. The last four are the wide forms."""
SIGNED_NUMBER = re.compile(r"[+-]([0-9.,]*[0-9]([eE][+-]?[0-9]+)?%?)?")
PART = re.compile(r"(.*) \(part [0-9]+\)", re.S)
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_ESCAPE = re.compile(r"_x((?i:00[01][0-9A-F]|005F|FFF[EF]))_")
"""LibreOffice writes the digits in lower case."""


def is_predictions(header: Iterable[str]) -> bool:
    """Only there is a leading apostrophe known to be no part of the text."""
    names = set(header)
    return "prediction" in names and not names.isdisjoint(("confidence", "release"))


def is_formula(text: str) -> bool:
    return text.startswith(FORMULA_SIGNS) and not SIGNED_NUMBER.fullmatch(text)


def guarded(text: str) -> str:
    """For CSV. A formula's own apostrophes get one more, so that `unguarded` undoes it exactly."""
    return f"'{text}" if is_formula(text.lstrip("'")) else text


def unguarded(text: str) -> str:
    return text.removeprefix("'") if is_formula(text.lstrip("'")) else text


def escaped(text: str) -> str:
    """For a workbook, in Excel's way of writing what XML cannot hold."""
    return _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def part_name(name: str, number: int) -> str:
    """The column in which a text goes on that one cell of a workbook cannot hold."""
    return f"{name} (part {number})"


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
