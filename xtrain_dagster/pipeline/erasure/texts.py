"""Reports, notes and logs as they are without what they quote of the erased rows."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.exclude_file import ROW_ID
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.quotes import Quotes
from xtrain_dagster.stages.evaluate.pages import HTML, write_pages
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.store.entry import PAGE

ERASED = "[erased]"
TEXT_SUFFIXES = (".json", ".jsonl", ".md", ".html", ".log", ".txt")
QUOTING_LISTS = ("flips", "confusions", "moves", "examples", "items")
"""An entry of one of these is about one row, and goes whole."""
FREE_TEXT = (
    "answers",
    "error",
    "labels",
    "live_fails",
    "new_data",
    "notices",
    "reason",
    "reasons",
    "rows",
    "text",
    "value",
)
"""The other fields hold xtrain's own words, which a short prompt may happen to be."""


@dataclass(frozen=True)
class Eraser:
    lists: Sequence[Exclusions]
    found: frozenset[str] = frozenset()
    """The ids of further rows that the lists exclude."""

    @cached_property
    def quotes(self) -> Quotes:
        known = (known for each in self.lists for known in each.known.values())
        return Quotes(opening for each in known for opening in each.openings)

    @cached_property
    def ids(self) -> set[str]:
        return {*self.found, *(row_id for each in self.lists for row_id in each.by_id())}

    def _is_about_one(self, text: str) -> bool:
        """By its id too, since a prompt may be too short to be found by its text."""
        return self.quotes.are_in(text) or not self.ids.isdisjoint(ROW_ID.findall(text))

    def from_test(self, accepted: Accepted) -> Accepted:
        for exclusions in self.lists:
            accepted = accepted.without(exclusions)
        return accepted

    def from_folder(self, folder: Path) -> dict[Path, bytes]:
        """The new content of each file directly in it that has to change."""
        files = [path for path in sorted(folder.glob("*")) if path.suffix in TEXT_SUFFIXES]
        if (folder / REPORT).exists():  # Its pages are written from it.
            files = [path for path in files if path.name not in (HTML, PAGE)]
        changed = {path: new for path in files if (new := self.from_file(path)) is not None}
        if report := changed.get(folder / REPORT):
            with tempfile.TemporaryDirectory() as scratch:
                write_pages(Report.model_validate_json(report), Path(scratch))
                for page in Path(scratch).iterdir():
                    changed[folder / page.name] = page.read_bytes()
        return changed

    def from_file(self, path: Path) -> bytes | None:
        text = path.read_text("utf-8", errors="replace")
        try:
            if path.name == ACCEPTED:
                new = self.from_test(old := Accepted.read(path))
                return None if new == old else new.as_text().encode()
            if not self._is_about_one(text):
                return None
            if path.suffix == ".json":
                cleared = self._cleared(fields := json.loads(text))
                return None if cleared == fields else f"{json.dumps(cleared, indent=2)}\n".encode()
        except ValueError:  # A damaged record is text like any other.
            pass
        lines = [ERASED if self.quotes.are_in(line) else line for line in text.split("\n")]
        return None if "\n".join(lines) == text else "\n".join(lines).encode()

    def _cleared(self, value: JsonValue, name: str = "") -> JsonValue:
        if isinstance(value, dict):
            if name == "spellings":  # By label.
                return {key: each for key, each in value.items() if not self.quotes.are_in(key)}
            is_marked = {"ids", "answers", "reasons"} <= value.keys()
            fields = value | self._without_marks(value) if is_marked else value
            return {key: self._cleared(each, key) for key, each in fields.items()}
        if isinstance(value, list):
            if name in QUOTING_LISTS:
                return [each for each in value if not any(map(self._is_about_one, _texts(each)))]
            return [self._cleared(each, name) for each in value]
        is_free = isinstance(value, str) and name in FREE_TEXT
        return ERASED if is_free and self.quotes.are_in(str(value)) else value

    def _without_marks(self, scores: dict[str, Any]) -> dict[str, JsonValue]:
        """A judge's reason seldom quotes its item, so both it and the answer go by the id."""
        return {
            name: [
                ERASED if item.partition(":")[0] in self.ids else text
                for item, text in zip(scores["ids"], scores[name], strict=True)
            ]
            for name in ("answers", "reasons")
        }


def _texts(value: JsonValue) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for name, each in value.items() if name != "role" for text in _texts(each))
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))
    elif isinstance(value, str):
        yield value
