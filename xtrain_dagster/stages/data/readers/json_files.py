"""JSON Lines, arrays, and objects that hold an array, whichever of the two endings they have."""

import io
import json
import re
from typing import IO, Any

from xtrain_dagster.stages.data.readers.lines import FENCE, open_text, read_lines
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.values import (
    DECODER,
    MAX_ROW_BYTES,
    BadFileError,
    column_name,
    too_deep,
    too_large,
)

CHUNK = 1 << 16
WRAPPERS = ("data", "rows", "records", "examples", "items")
VALIDATION = ("validation", "valid", "val", "dev")
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")


def read_json(stream: io.BufferedReader, hints: Hints) -> Records:
    head = stream.peek(CHUNK)[:CHUNK]
    if _is_one_row_a_line(FENCE.sub("", head.decode("utf-8-sig", "replace")), hints):
        for number, line in enumerate(read_lines(stream), 1):
            if (line := line.strip()) and not FENCE.fullmatch(line):
                yield number, line.removesuffix(",")
        return
    scanner = _Scanner(open_text(stream))
    while opening := scanner.peek():
        if opening == "[":
            yield from _items(scanner)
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
        holds_turns = opening and column_name(opening[1]).startswith(("messages", "conversation"))
        return not (lines[0].startswith("[") or (not holds_turns and (opening or wraps)))
    if lines[0].startswith("["):
        return lines[0].endswith("]") and not lines[0].startswith("[{") and lines[1][:1] == "["
    return not (lines[0].endswith(("{", "[")) or lines[1].startswith('"'))


def _holders(hints: Hints) -> tuple[str, ...]:
    """The names under which an object may hold the rows."""
    split = column_name(hints.split)
    return (*(VALIDATION if split in VALIDATION else [split]), *WRAPPERS)


def _items(scanner: "_Scanner") -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.value()[:2]
        if not scanner.take(",") and scanner.peek() != "]":
            raise scanner.broken("expected a comma or the end of the list")


def _object(scanner: "_Scanner", hints: Hints) -> Records:
    """The rows under the split's name, if the object has them. Otherwise it is a row itself."""
    line, members, lists, size, wraps = scanner.line, [], [], 0, False
    scanner.take("{")
    while not scanner.take("}"):
        _, key, name = scanner.value()
        if not isinstance(name, str) or not scanner.take(":"):
            raise scanner.broken("expected a name in quotes and a colon")
        is_list = scanner.peek() == "["
        if is_list and column_name(name) in _holders(hints):
            wraps = True
            yield from _items(scanner)
        elif is_list and wraps:
            for _ in _items(scanner):
                pass
        else:
            members.append(f"{key}:{scanner.value()[1]}")
            if is_list:
                lists.append(name)
            if (size := size + len(members[-1])) > MAX_ROW_BYTES:
                raise too_large(line)
        if not scanner.take(",") and scanner.peek() != "}":
            raise scanner.broken("expected a comma or the end of the object")
    if wraps:
        return
    if len(lists) == len(members) and {"train", "test", *VALIDATION} & set(lists):
        raise BadFileError(f"no split {hints.split}. Set data.split to one of: {', '.join(lists)}.")
    yield line, "{" + ",".join(members) + "}"


class _Scanner:
    """Walks through JSON of any size, holding one value at a time."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.buffer, self.at, self.line = text, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def skip(self, pattern: re.Pattern[str]) -> bool:
        self._fill()
        if found := pattern.match(self.buffer, self.at):
            self.at = found.end()
        return bool(found)

    def value(self) -> tuple[int, str, Any]:
        """The next value's line, its text and what it parses to."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.at)
            except RecursionError:
                raise too_deep(self.line) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 12
                if cut and self._fill():
                    continue
                self._advance(error.pos)
                raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            # A number near the end of the buffer may go on in the next chunk.
            if end < len(self.buffer) - 2 or not self._fill():
                break
        line, text = self.line, self.buffer[self.at : end]
        self._advance(end)
        return line, text, value

    def broken(self, cause: str) -> BadFileError:
        cause = cause if self.peek() else "the file ends too early"
        return BadFileError(f"not valid JSON ({cause}). Mend it, or export it again.", self.line)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _fill(self) -> bool:
        held = len(self.buffer) - self.at
        if held > MAX_ROW_BYTES + CHUNK:
            raise too_large(self.line)
        if more := self.text.read(max(CHUNK, held)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)
