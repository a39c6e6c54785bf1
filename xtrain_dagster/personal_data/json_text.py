"""Changing the strings and numbers of a JSON text, and nothing else of it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic_core import from_json

LONGEST_LABEL = 48
_OPENING = re.compile(r'\s*[\[{"]')
_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|-?[0-9][0-9.eE+-]*|[\[\]{}]')


@dataclass
class _Level:
    outer_key: str
    key: str = ""
    times_used: dict[str, int] = field(default_factory=dict)

    def new_key(self, given: str, changed: str) -> str:
        """Two addresses as keys must not become one key, which would lose a value."""
        times = self.times_used[changed] = self.times_used.get(changed, 0) + 1
        self.key = changed if times == 1 or changed == given else f"{changed} #{times}"
        return self.key


def is_json(text: str) -> bool:
    """An object, a list or a string. A bare number is taken as text."""
    if not _OPENING.match(text):
        return False
    try:  # Deep nesting crashes json.loads, once a library has raised the recursion limit.
        from_json(text.encode(errors="replace"))
    except ValueError:
        return False
    return True


def change_leaves(text: str, change: Callable[[str, str], str]) -> str:
    """`change` gets each key, string and number, and the keys that it stands under.

    A number that it changes becomes a string.
    """
    levels = [_Level("")]

    def replace(token: re.Match[str]) -> str:
        level = levels[-1]
        if token[0] in "[{":
            levels.append(_Level(level.key or level.outer_key))
            return token[0]
        if token[0] in "]}":
            levels.pop()
            return token[0]
        # A table with gaps writes its whole numbers as 1.0.
        given = json.loads(token[1]) if token[1] else token[0].removesuffix(".0")
        if token[2]:
            changed = level.new_key(given, change(given, ""))
        else:
            changed = change(
                given, f"{level.outer_key[-LONGEST_LABEL:]} {level.key[-LONGEST_LABEL:]}".strip()
            )
        if changed == given:
            return token[0]
        return json.dumps(changed, ensure_ascii=token[0].isascii()) + (token[2] or "")

    return _TOKEN.sub(replace, text)
