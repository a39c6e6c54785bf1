"""The prompts that need no review: the data's, the test's, and those that have feedback."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.item import ReviewItem
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Item, read_items
from xtrain_dagster.stages.data.parts import open_parts
from xtrain_dagster.stages.data.quotes import COMMON_ROWS
from xtrain_dagster.stages.data.wording import fingerprint, joined_text
from xtrain_dagster.traffic.feedback import Feedback

NEWEST_JUDGED = 1000
"""A near copy of one of so many prompts with feedback is left out too."""


class KnownPrompts:
    def __init__(self, context: ReviewContext) -> None:
        rows = Counter[int]()
        for table in _row_tables(context):
            distinct = table.group_by(["prompt", "id"]).aggregate([])
            rows |= Counter(distinct["prompt"].drop_null().to_pylist())
        self._fixed = {prompt for prompt, count in rows.items() if count > COMMON_ROWS}
        """A question that many rows share. What it is about stands in their system prompts."""
        self._rows = set(rows)
        self._tested = {fingerprint(item.question) for item in _test_items(context)}
        latest: dict[str, tuple[int, Feedback | None]] = {}
        self.newest_judged = deque[str](maxlen=NEWEST_JUDGED)
        for _, entry in context.log.entries():
            text = self.text_of(ReviewItem.of(entry))
            is_open = entry.rating is False and entry.origin != "review" and bool(entry.answer)
            latest[entry.id] = fingerprint(text), entry if is_open else None
            if not is_open:
                self.newest_judged.append(text)
        self._judged = {prompt for prompt, is_open in latest.values() if not is_open}
        self._ids = set(latest)
        self.rated_wrong = [entry for _, entry in reversed(latest.values()) if entry]
        """Newest first. They have no correction, and no review has had them."""

    def text_of(self, item: ReviewItem) -> str:
        """The form in which prompts are compared."""
        text = joined_text(item.messages)
        if self._fixed and fingerprint(text) in self._fixed:
            systems = (each["content"] for each in item.own_turns if each["role"] == "system")
            return joined_text(item.messages, *systems)
        return text

    def why_not(self, item: ReviewItem, prompt: int, *, is_rated_wrong: bool) -> str | None:
        """`prompt` is the hash of its text. Under KTO, what was rated wrong is a row already."""
        if prompt in self._judged or (item.id in self._ids and not is_rated_wrong):
            return "with feedback"
        if prompt in self._tested or (prompt in self._rows and not is_rated_wrong):
            return "in the data or the test"
        return None


def _row_tables(context: ReviewContext) -> Iterator[pa.Table]:
    if context.source_rows:
        yield open_parts(context.source_rows.path)[1].select(["id", "prompt"])
    if context.live:
        path = context.registry.folder(context.live.number) / TRAINED_ROWS
        if "prompt" in pq.read_schema(path).names:
            yield pq.read_table(path, columns=["id", "prompt"])


def _test_items(context: ReviewContext) -> Iterator[Item]:
    if entry := last_entry(context.home, context.file.name, "eval_items"):
        yield from (item for items in read_items(entry.path).values() for item in items)
    if context.live and (
        path := context.live.test_in(context.registry.folder(context.live.number))
    ):
        with suppress(OSError, ValueError):  # The gate says so.
            yield from (item for test in Accepted.read(path).tests for item in test.items)
