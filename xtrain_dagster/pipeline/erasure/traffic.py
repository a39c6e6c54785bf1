"""Erasing excluded rows from the captures, the feedback and all else under `traffic/`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.exchanges import Exchange, excluded_exchanges
from xtrain_dagster.stages.data.exclude_file import is_answer_id
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.excluded_rows import TEMPLATE_SAMPLE, excluded_rows, stored_tables
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.parse import Parsed, with_row
from xtrain_dagster.stages.data.parts import SCHEMA
from xtrain_dagster.stages.data.quotes import (
    COMMON_ROWS,
    Quotes,
    openings_of,
    turns_of,
)
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.verdicts import Verdict, context_of
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, said
from xtrain_dagster.store.store import Store
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.feedback import FeedbackLog
from xtrain_dagster.traffic.shadow_files import ShadowFiles

BATCH_ROWS = 4096


@dataclass
class Traffic:
    """One recipe's."""

    home: Home
    recipe: str
    gone: set[str] = field(default_factory=set)
    """The ids of the answers that `find` has found."""

    def exchanges(self) -> Iterator[Exchange]:
        for _, each in FeedbackLog(self.home, self.recipe).entries():
            replies = tuple(filter(None, (each.correction, each.answer)))
            yield Exchange(each.id, each.messages, replies, each.row)
        for capture in Captures(self.home, self.recipe).newest_first():
            yield Exchange(capture.answer_id, capture.messages, (capture.answer,))

    def find(self, lists: Sequence[Exclusions], store: Store) -> set[str]:
        """Gives the ids of their rows in the store, which the lists know until the purge ends."""
        exchanges, learnt = self.exchanges(), Excluded()
        while batch := [*islice(exchanges, BATCH_ROWS)]:
            if found := [each for listed in lists for each in excluded_exchanges(batch, listed)]:
                self.gone.update(each.id for each in found)
                learnt |= _openings(found, batch)
        ids, keys = set[str](), pa.array([*map(fingerprint, self.gone)], pa.int64())
        for _, table in stored_tables(store) if self.gone else ():
            ids.update(table["id"].filter(pc.is_in(table["key"], keys)).drop_null().to_pylist())
        lists[0].learn(min(lists[0].known), learnt | Excluded(ids=frozenset(ids)), keep=False)
        return ids

    def erase(self, quotes: Quotes, *, dry_run: bool) -> list[Path]:
        """Gives the files that change. All but feedback goes for a mere quotation too."""
        log, captures = FeedbackLog(self.home, self.recipe), Captures(self.home, self.recipe)
        answers = Counter(hash(said(each.answer)) for each in captures.newest_first())
        captured = [
            each
            for each in captures.newest_first()
            if each.answer_id in self.gone
            or quotes.are_in(joined_text(each.messages))
            # A long label passes for a quotation.
            or (answers[hash(text := said(each.answer))] <= COMMON_ROWS and quotes.are_in(text))
        ]
        rated = {each.id for each in log.logged() if each.record and each.id in self.gone}
        ids = self.gone | {each.id for each in captured}
        shadow = ShadowFiles(self.home, self.recipe)
        changed = shadow.erase(
            lambda line: quotes.are_in(line) or any(each in line for each in ids), dry_run=dry_run
        )
        databases = (log.database.path.name, captures.database.path.name)
        others = [
            path
            for path in sorted(shadow.folder.parent.rglob("*"))
            if path.is_file() and path.parent != shadow.folder
            if not path.name.startswith(databases)
            if quotes.are_in(path.read_text("utf-8", errors="replace"))
        ]
        if not dry_run:
            for path in others:
                path.unlink(missing_ok=True)
            captures.remove(captured)
            captures.database.leave_no_old_bytes()
            log.erase(rated)
        held = {captures.database.path: captured, log.database.path: rated}
        return [*changed, *others, *(path for path in held if held[path])]


def all_traffic(home: Home) -> list[Traffic]:
    return [Traffic(home, path.name) for path in sorted(home.traffic.glob("*/"))]


def learn_completions(traffic: Traffic, lists: Sequence[Exclusions], *, keep: bool) -> None:
    """What the listed ids stand for. No run has seen one that was only captured, or rated bad."""
    listed = {entry for each in lists for entry in each.known if is_answer_id(entry)}
    if not listed:
        return
    named = [each for each in traffic.exchanges() if listed & {each.id, each.completion}]
    if not named:
        return
    # The others show whether a prompt is a fixed question, and which words are a template.
    prompts = {joined_text(each.messages) for each in named}
    alike = (each for each in traffic.exchanges() if joined_text(each.messages) in prompts)
    others = (islice(each, TEMPLATE_SAMPLE) for each in (alike, traffic.exchanges()))
    records = [parsed._asdict() for each in chain(named, *others) for parsed in _parsed(each)]
    for exclusions in lists:
        excluded_rows(pa.Table.from_pylist(records, SCHEMA), exclusions, keep=keep, is_all=False)


def _parsed(exchange: Exchange) -> Iterator[Parsed]:
    for row in exchange.as_rows():
        found = Verdict("approved", context_of(row)).as_text()
        yield with_row(Parsed(0, key=fingerprint(exchange.id), found=found), row, None)


def _openings(found: Iterable[Exchange], batch: Sequence[Exchange]) -> Excluded:
    """Of each one's question, by which the pages that quote it are found."""
    sample = (row for each in batch[:TEMPLATE_SAMPLE] for row in each.as_rows())
    others = [text for row in sample for text, _ in turns_of(row)]
    asked = {said(each.messages[-1]) for each in found if len(each.messages) <= 2}
    rows = (Row("", "prompt", (turn("user", text),)) for text in asked)
    return Excluded(openings=frozenset(each for row in rows for each in openings_of(row, others)))
