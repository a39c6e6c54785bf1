"""Today's rows and what became of each, beside those that the live release was trained on."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from xtrain_dagster.releases.findings import ROWS_SHOWN
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import TRAINED_ROWS, Reference
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.metrics import SourceMetrics, TokenMetrics
from xtrain_dagster.stages.data.quarantine.record import QUARANTINED
from xtrain_dagster.stages.data.quarantine_pins import as_read
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.shards import DROPPED_FILE, shard_files
from xtrain_dagster.stages.data.sources.feedback import Span
from xtrain_dagster.stages.data.sources.pinned import FEEDBACK, OWN_FILES
from xtrain_dagster.stages.data.split import SURPLUS
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, TOKEN_SHARDS, DataInputs
from xtrain_dagster.stages.data.trained_rows import read_trained_rows
from xtrain_dagster.stages.data.verdicts import has_verdict
from xtrain_dagster.stages.data.wording import answer_text, prompt_text
from xtrain_dagster.store.entry import Entry, Ingredients
from xtrain_dagster.store.store import Store

Mask = NDArray[np.bool_]
ROWS_A_LABEL = 10
FEEDBACK_FILE = rf"(data\.mix\[\d+\]:)?{FEEDBACK}"


class Today:
    def __init__(self, inputs: DataInputs) -> None:
        table = self.table = RowTable(inputs.source_rows.path)
        shards, tokens = inputs.dataset_shards.path, inputs.token_shards.path
        self.ids = table.table["id"].combine_chunks()
        self.answers = table.numbers("answer")
        self.read = SourceMetrics.of(inputs.source_rows)
        self.digests = as_read(
            digests_of(inputs.source_rows.manifest.ingredients), self.read.quarantined
        )
        self.is_own = np.isin(np.arange(len(self.ids)), table.read_from(role="own"))
        self.is_trained = self.among(pq.read_table(tokens / TRAINED_ROWS)["id"])
        held = [*shard_files(shards, "eval"), *shard_files(shards, "test")]
        self.is_kept = self.is_trained.copy()
        """Trained on, or held out. Every exact copy counts."""
        for path in held:
            self.is_kept |= self.among(pq.read_table(path, columns=["id"])["id"])
        self.is_own_kept = self.is_own & self.is_kept
        self.dropped = pq.read_table(shards / DROPPED_FILE)
        self.untokenised = pq.read_table(tokens / DROPPED_FILE)

    @cached_property
    def sizes(self) -> Counter[str]:
        """The rows of each file, but for those in quarantine."""
        sizes = Counter({part.name: part.rows for part in self.table.parts})
        aside = [at for at, drop in self.table.drops.items() if drop.reason == QUARANTINED]
        sizes.subtract(self.table.parts[n].name for n in self.table.part_of[aside].tolist())
        return sizes

    @cached_property
    def is_filed(self) -> Mask:
        """The kept rows of the recipe's own files, as against its feedback."""
        return self.is_own_kept & ~self.table.is_feedback

    @cached_property
    def judged(self) -> Positions:
        """The origins of the prompts that feedback is about. It decides which rows they give."""
        return np.unique(self.table.origins[has_verdict(self.table.table)])

    @cached_property
    def is_surplus(self) -> Mask:
        """The rows that a `weight`, or feedback's `max_samples`, has no room for."""
        return self.among(self.dropped.filter(pc.starts_with(pc.field("detail"), SURPLUS))["id"])

    @cached_property
    def is_overruled(self) -> Mask:
        """The rows that an entry of feedback has superseded."""
        by = pc.match_substring_regex(pc.field("detail"), rf"^by {FEEDBACK_FILE}:\d+$")
        return self.among(self.dropped.filter((pc.field("reason") == "superseded") & by)["id"])

    def among(self, ids: pa.ChunkedArray) -> Mask:
        return np.asarray(pc.is_in(self.ids, ids.combine_chunks(), skip_nulls=True), bool)

    def distinct(self, rows: Mask) -> Positions:
        """Of exact copies, the first."""
        positions = np.flatnonzero(rows)
        ids = self.ids.take(positions)
        return positions[np.asarray(pc.index_in(pc.unique(ids), ids), np.int64)]

    def by_file(self, positions: Positions) -> dict[str, Positions]:
        parts = self.table.part_of[positions]
        return {self.table.parts[n].name: positions[parts == n] for n in np.unique(parts).tolist()}

    def files_of(self, positions: Positions) -> list[str]:
        """The one with most of these rows first."""
        files = self.by_file(positions)
        return sorted(files, key=lambda name: -len(files[name]))

    def count_answers(self, positions: Positions) -> Counter[int]:
        return Counter(self.answers[positions].tolist())

    def quoted(self, positions: Positions) -> list[str]:
        """The first few, each with its file and line."""
        rows = ((at, self.table.row(at)) for at in positions[:ROWS_SHOWN].tolist())
        return [
            f"{self.table.place(at)}: {prompt_text(row)[:100]!r} → {answer_text(row)[:60]!r}"
            for at, row in rows
        ]


@dataclass(frozen=True)
class Before:
    name: str
    rows: pa.Table
    """As in `trained_rows.parquet`."""
    pinned: dict[str, str]
    """As `digests_of` gives them."""
    read: SourceMetrics
    tokens: TokenMetrics

    @classmethod
    def of(cls, live: Reference, store: Store, today: Entry) -> "Before":
        stages = read_receipt(live.folder).stages
        rows = read_trained_rows(live, store, today).filter(pc.field("file").is_valid())
        source, tokens = stages[SOURCE_ROWS.name], TokenMetrics.of(stages[TOKEN_SHARDS.name])
        files = digests_of(source.ingredients)
        return cls(live.weights.name, rows, files, SourceMetrics.of(source), tokens)

    @cached_property
    def digests(self) -> dict[str, str]:
        return as_read(self.pinned, self.read.quarantined)

    def last_entry(self, feedback: str) -> int:
        """The newest that its run read."""
        return Span.of(digest).last if (digest := self.pinned.get(feedback)) else 0

    def numbers(self, column: str) -> Positions:
        """With -2 for none, which no value of today's equals."""
        return np.asarray(self.rows[column].fill_null(-2), np.int64)

    def texts(self, column: str) -> list[str | None]:
        """Releases from before there were teachers lack some columns."""
        if column not in self.rows.column_names:
            return [None] * self.rows.num_rows
        return self.rows[column].to_pylist()

    @cached_property
    def is_written(self) -> Mask:
        return np.array([name is not None for name in self.texts("teacher")], bool)

    @cached_property
    def is_own(self) -> Mask:
        return np.asarray(pc.is_in(self.rows["file"], pa.array([*self.digests], pa.string())), bool)

    @cached_property
    def is_feedback(self) -> Mask:
        names = pa.array([*filter(is_feedback, self.digests)], pa.string())
        return np.asarray(pc.is_in(self.rows["file"], names), bool)

    @cached_property
    def is_filed(self) -> Mask:
        return self.is_own & ~self.is_feedback

    @cached_property
    def labels(self) -> dict[int, int]:
        """The rows with each answer."""
        answers = self.numbers("answer")[self.is_own]
        values, counts = np.unique(answers[answers >= 0], return_counts=True)
        return dict(zip(values.tolist(), counts.tolist(), strict=True))

    @property
    def looks_labelled(self) -> bool:
        return 1 < len(self.labels) <= sum(self.labels.values()) / ROWS_A_LABEL


def is_changed(today: Today, before: Before) -> Mask:
    """The rows of the recipe's own files that are new or have changed since the live release."""
    names = (part.name for part in today.table.parts)
    changed = [
        name in today.digests and today.digests[name] != before.digests.get(name) for name in names
    ]
    return np.array(changed, bool)[today.table.part_of]


def is_feedback(file: str) -> bool:
    return re.fullmatch(FEEDBACK_FILE, file) is not None


def digests_of(source_rows: Ingredients) -> dict[str, str]:
    """Of the recipe's own files, and its feedback."""
    pinned: Any = source_rows.pinned
    files = dict(pinned[OWN_FILES])
    for field, its in pinned.items():
        if field.startswith("data.mix") and isinstance(its, dict) and FEEDBACK in its:
            files[f"{field}:{FEEDBACK}"] = its[FEEDBACK]
    return files
