"""Putting typed placeholders in the place of personal data."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, TypeVar

from xtrain_dagster.base.home import Home
from xtrain_dagster.personal_data.json_text import change_leaves, is_json
from xtrain_dagster.personal_data.names import NameFinder
from xtrain_dagster.personal_data.plain import Span
from xtrain_dagster.personal_data.redaction import NAME, PLACEHOLDERS, Redaction
from xtrain_dagster.personal_data.repeats import Repeats
from xtrain_dagster.recipe.redact import PersonalKind

T = TypeVar("T")
Counts = Counter[str] | None
Turn = Mapping[str, Any]
Turns = tuple[dict[str, Any], ...]

MOST_PASSES = 8
"""Replacing a value can uncover its neighbour. Without a limit, a chain of those takes long."""
STRUCTURE = frozenset(
    {"role", "type", "id", "tool_call_id", "call_id", "signature", "weight", "index", "status"}
    | {"image_url", "video_url", "audio_url", "input_audio", "audio", "file"}
)
"""A turn's fields that hold no text of anyone's. Every other one is redacted."""
_AFTER_A_KEY = re.compile(r'": ?\Z')
_BEFORE_THE_NEXT = re.compile(r"\s{0,16}[,}]")


class Redactor:
    """Redacting twice changes nothing more. Threads and forked processes may share one.

    In each method, `counts` is raised by one for each value, under its kind. A value that is
    found in one place is replaced throughout what the call was given, or in its item of a batch.
    """

    def __init__(self, redaction: Redaction, home: Home | None = None) -> None:
        self.redaction = redaction
        self._finder = None
        if redaction.names:
            self._finder = NameFinder(redaction.names, home or Home.from_environment())
        self._names_in: Callable[[str], list[Span]] | None = None
        """Set in the copy that redacts one batch."""
        self._repeats: Repeats | None = None
        """Set in the copy that redacts one item."""

    @classmethod
    def of_kinds(cls, kinds: Iterable[PersonalKind]) -> "Redactor":
        """It leaves names, and so needs no model."""
        return cls(Redaction(kinds=tuple(kinds)))

    def load(self) -> None:
        """Does now what the first text would wait for."""
        _patterns()
        if self._finder:
            self._finder.load()

    def text(self, text: str, counts: Counts = None) -> str:
        """JSON stays JSON, in its own layout."""
        if self._repeats is None:
            return self.whole(Redactor.text, text, counts)
        return self._labelled(text, "", self._repeats, counts)

    def value(self, value: Any, counts: Counts = None) -> Any:
        """Any JSON value, with its keys. A key says what its value is, like a word before it."""
        if isinstance(value, str):
            return self.text(value, counts)
        written = json.dumps([value], ensure_ascii=False, default=str)
        redacted = self.text(written, counts)
        return value if redacted == written else json.loads(redacted)[0]

    def turn(self, turn: Turn, counts: Counts = None) -> dict[str, Any]:
        """A row's turn or one of OpenAI's, with its parts, reasoning and calls."""
        if self._repeats is None:
            return self.whole(Redactor.turn, turn, counts)
        redacted = {}
        for field, given in turn.items():
            names_a_tool = field == "name" and turn.get("role") in (None, "tool", "function")
            if field in STRUCTURE or names_a_tool or given is None:
                redacted[field] = given
            elif field in ("function", "function_call") and isinstance(given, Mapping):
                redacted[field] = self.turn(given, counts)
            elif field in ("content", "tool_calls") and isinstance(given, list | tuple):
                redacted[field] = [self._part(each, counts) for each in given]
            else:
                redacted[field] = self.value(given, counts)
        return redacted

    def texts(self, texts: Sequence[str], counts: Counts = None) -> list[str]:
        """As `text` gives them, and quicker where names are looked for."""
        return self.batch(Redactor.text, texts, counts)

    def turns(self, turns: Sequence[Turn], counts: Counts = None) -> list[dict[str, Any]]:
        """Of one conversation."""
        if self._repeats is None:
            return self.whole(Redactor.turns, turns, counts)
        return [self.turn(each, counts) for each in turns]

    def chat(
        self,
        messages: Sequence[Turn],
        tools: Sequence[Turn],
        *replies: Turn | None,
        labels: Collection[str] = (),
    ) -> tuple[Turns, Turns, list[Any]]:
        """A request, and any replies to it. One of `labels` is a release's own text, and stays."""

        def redact(one: Redactor, _: object, __: Counts) -> tuple[Turns, Turns, list[Any]]:
            asked, offered = tuple(one.turns(messages)), tuple(one.turns(tools))
            said = [
                each if not each or str(each.get("content")).strip() in labels else one.turn(each)
                for each in replies
            ]
            return asked, offered, said

        return self.whole(redact, None)

    def whole(
        self, redact: Callable[["Redactor", Any, Counts], T], item: Any, counts: Counts = None
    ) -> T:
        """A batch of one."""
        return self.batch(redact, [item], counts)[0]

    def _part(self, part: Any, counts: Counts) -> Any:
        is_part = isinstance(part, Mapping) and ("type" in part or "function" in part)
        return self.turn(part, counts) if is_part else self.value(part, counts)

    def batch(
        self,
        redact: Callable[["Redactor", Any, Counts], T],
        items: Sequence[Any],
        counts: Counts = None,
    ) -> list[T]:
        """`redact` for each item. It may be called several times, so it must change only `counts`.

        Each round notes the texts that the model has not read, and it reads them together.
        """
        if self._repeats is not None:
            return [redact(self, item, counts) for item in items]
        if not self._finder:
            return [self._item(redact, item, counts) for item in items]
        known, wanted = dict[str, list[Span]](), list[str]()

        def names_in(text: str) -> list[Span]:
            if text not in known:
                wanted.append(text)
            return known.get(text, [])

        twin = copy(self)
        twin._names_in = names_in
        while True:
            counted = Counter[str]()
            results = [twin._item(redact, item, counted) for item in items]
            if not wanted:
                break
            distinct = [*dict.fromkeys(wanted)]
            known.update(zip(distinct, self._finder.find(distinct), strict=True))
            wanted.clear()
        if counts is not None:
            counts.update(counted)
        return results

    def _item(self, redact: Callable[["Redactor", Any, Counts], T], item: Any, counts: Counts) -> T:
        twin = copy(self)
        twin._repeats = repeats = Repeats()
        for _ in range(MOST_PASSES):
            result = redact(twin, item, counted := Counter[str]())
            if not repeats.were_missed():
                break
        if counts is not None:
            counts.update(counted)
        return result

    def _labelled(self, text: str, label: str, repeats: Repeats, counts: Counts) -> str:
        before = f"{label}: " if label else ""
        for _ in range(MOST_PASSES):
            if is_json(text):
                return change_leaves(
                    text, lambda leaf, key: self._labelled(leaf, key or label, repeats, counts)
                )
            found = [
                (max(0, start - len(before)), end - len(before), kind)
                for start, end, kind in _patterns()(before + text, self.redaction.kinds)
                if end > len(before)
            ]
            if not found and self._names_in:
                found = [(start, end, NAME) for start, end in self._names_in(text)]
            for start, end, kind in found:
                repeats.learn(text[start:end], kind)
            if not (found := found or repeats.find(text)):
                break
            text = _replaced(text, found)
            if counts is not None:
                counts.update(kind for _, _, kind in found)
        repeats.note_done(text)
        return text


def _replaced(text: str, found: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, kind in found:
        placeholder = PLACEHOLDERS[kind]
        follows_a_key = _AFTER_A_KEY.search(text, max(0, start - 3), start)
        if follows_a_key and text[start:end].isdigit() and _BEFORE_THE_NEXT.match(text, end):
            placeholder = f'"{placeholder}"'  # It is a number of JSON that stands among other text.
        pieces += [text[done:start], placeholder]
        done = end
    return "".join([*pieces, text[done:]])


@cache
def _patterns() -> Callable[[str, Sequence[str]], list[tuple[int, int, str]]]:
    """The validators are slow to import, and an idle run needs none."""
    from xtrain_dagster.personal_data.patterns import find_values

    return find_values
