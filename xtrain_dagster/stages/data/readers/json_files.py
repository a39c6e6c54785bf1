"""JSON Lines, arrays, and objects that hold an array, whichever of the two endings they have."""

import io
import re
from typing import Any

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.columns import PROMPT, REPLY
from xtrain_dagster.stages.data.messages import holds_turns
from xtrain_dagster.stages.data.readers.json_scanner import CHUNK, Scanner
from xtrain_dagster.stages.data.readers.lines import FENCE, open_text, read_lines
from xtrain_dagster.stages.data.readers.record import (
    QUESTION,
    VALIDATION,
    Hints,
    Records,
    split_names,
)
from xtrain_dagster.stages.data.values import (
    MAX_ROW_BYTES,
    BadFileError,
    column_name,
    too_large,
)

WRAPPERS = ("data", "rows", "records", "examples", "items")
TURNS = ("messages", "conversation", "conversations", "contents", "segments")
"""An object that has one of these is a row, whatever other lists it has."""
ROW_LISTS = (*TURNS, "system", "tools", "input")
_COLUMN = re.compile(r'\{\s*"[^"]*"\s*:\s*(\{\s*"\d+"\s*:|\[\s*")')


def read_json(stream: io.BufferedReader, hints: Hints) -> Records:
    head = stream.peek(CHUNK)[:CHUNK]
    text = FENCE.sub("", head.decode("utf-8-sig", "replace"))
    if hints.part is not None and not text.lstrip().startswith("{"):
        raise BadFileError(f"it has no splits, so none named {hints.part}.")
    if hints.part is None and _is_one_row_a_line(text, hints):
        for number, line in enumerate(read_lines(stream), 1):
            if (line := line.strip()) and not FENCE.fullmatch(line):
                yield number, line.removesuffix(",")
        return
    scanner = Scanner(open_text(stream))
    while opening := scanner.peek():
        if opening == "[":
            yield from _items(scanner, hints)
        elif opening == "{":
            yield from _object(scanner, hints)
        elif not scanner.skip(FENCE):
            raise scanner.broken("expected an object or a list")
        scanner.take(",")


def _is_one_row_a_line(head: str, hints: Hints) -> bool:
    lines = [line.strip() for line in re.split("[\r\n]+", head.strip(), maxsplit=2)]
    if not lines[0].startswith(("{", "[")):
        return True
    if len(lines) == 1:  # One line that fills the head: a long row, or a whole minified file.
        opening = re.match(r'\{\s*"([^"]*)"\s*:\s*\[\s*[{\[]', lines[0])
        wraps = any(f'"{name}":' in lines[0] for name in (hints.split, *_holders(hints)))
        if opening and column_name(opening[1]).startswith(ROW_LISTS):
            return True
        return not (lines[0].startswith("[") or opening or wraps or _COLUMN.match(lines[0]))
    if lines[0].startswith("["):
        is_a_row = not lines[0].startswith("[{") or holds_turns(lines[0])
        return lines[0].endswith("]") and is_a_row and lines[1][:1] == "["
    return not (lines[0].endswith(("{", "[")) or lines[1].startswith('"'))


def _holders(hints: Hints) -> tuple[str, ...]:
    """The names under which an object may hold the rows."""
    return (*split_names(hints), *WRAPPERS) if hints.part is None else split_names(hints)


def _items(scanner: Scanner, hints: Hints) -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        line, text, value = scanner.value()
        yield line, {"text": value} if hints.may_lack_answers and isinstance(value, str) else text
        if not scanner.take(",") and scanner.peek() != "]":
            raise scanner.broken("expected a comma or the end of the list")


def _object(scanner: Scanner, hints: Hints) -> Records:
    """The rows under the split's name, if the object has them. Otherwise it is a row itself."""
    line, members, size, wraps = scanner.line, [], 0, False
    values: dict[str, Any] = {}
    names = scanner.names_ahead()
    scanner.take("{")
    while not scanner.take("}"):
        _, key, name = scanner.value()
        if not isinstance(name, str) or not scanner.take(":"):
            raise scanner.broken("expected a name in quotes and a colon")
        is_list = scanner.peek() == "["
        is_holder = is_list and column_name(name) in _holders(hints)
        if is_holder and not _is_row([*names, *values], hints):
            wraps = True
            yield from _items(scanner, hints)
        elif is_list and wraps:
            values[name] = sum(1 for _ in _items(scanner, hints))
        else:
            _, text, values[name] = scanner.value()
            members.append(f"{key}:{text}")
            if (size := size + len(members[-1])) > MAX_ROW_BYTES:
                raise too_large(line)
        if not scanner.take(",") and scanner.peek() != "}":
            raise scanner.broken("expected a comma or the end of the object")
    if wraps:
        if values:
            hints.leave_out(f"{first_few([*map(repr, values)])}, beside the list of rows")
        return
    if hints.part is not None:
        raise BadFileError(f"it has no split {hints.part}, only {first_few([*map(repr, values)])}.")
    are_lists = all(isinstance(value, list) for value in values.values())
    if are_lists and {"train", "test", *VALIDATION} & set(values):
        raise BadFileError(
            f"no split {hints.split}. Set data.split to one of: {', '.join(values)}."
        )
    yield from enumerate(_by_row(values) or ["{" + ",".join(members) + "}"], line)


def _is_row(names: list[str], hints: Hints) -> bool:
    found = set(map(column_name, names))
    if hints.of_prompts and hints.part is None and found & (QUESTION | hints.own_names):
        return True
    return bool(found & {*TURNS} or (found & {*PROMPT} and found & {*REPLY}))


def _by_row(columns: dict[str, Any]) -> list[Any]:
    """The rows of a table that was saved column by column, as pandas does unless told otherwise."""
    cells = {}
    for name, column in columns.items():
        if isinstance(column, dict) and all(map(str.isdecimal, column)):
            cells[name] = column
        elif isinstance(column, list) and not any(isinstance(each, dict) for each in column):
            cells[name] = dict(enumerate(column))
        else:
            return []
    positions = next(iter(cells.values()), {}).keys()
    if any(column.keys() != positions for column in cells.values()):
        return []
    return [{name: column[at] for name, column in cells.items()} for at in positions]
