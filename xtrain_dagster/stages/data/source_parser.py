"""Parsing one source into the cache. A file that was parsed under the same rules stays shut."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import memory_text
from xtrain_dagster.core.stage import Reporter, Silence
from xtrain_dagster.personal_data.redaction import redaction_identity
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.functions import load_pinned
from xtrain_dagster.stages.data.arrow_files import map_table, write_batches
from xtrain_dagster.stages.data.feedback_rows import parse_entry
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.data.parts import SCHEMA, joined
from xtrain_dagster.stages.data.quarantine.record import LeftOut
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.redacting.changes import changes_batch, read_changes, write_changes
from xtrain_dagster.stages.data.redacting.errors import redacted_errors
from xtrain_dagster.stages.data.redacting.passages import uncut
from xtrain_dagster.stages.data.redacting.rows import RowRedactor
from xtrain_dagster.stages.data.refusals import UnreadableFileError
from xtrain_dagster.stages.data.sample import sample_of
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourceFile, SourcePins
from xtrain_dagster.stages.data.sources.table import SOURCES
from xtrain_dagster.stages.data.values import BadFileError
from xtrain_dagster.store.store import Store

FORMAT = 5
BATCH_ROWS = 4096
BATCH_CHARACTERS = 8 << 20
SMALL_FILE_BYTES = 4 << 20
STORED_COPIES = 3
"""Parsed rows, shards and tokens each take about the room of the source."""
UNREAD = "unread.txt"
"""Beside a file's parsed rows: the parts of it that gave none, one a line."""
PARSING_FIELDS = {"split", "hf_config", "columns", "id_column", "system_prompt", "sample_by"}


@dataclass
class ReadFile:
    source: PinnedSource
    item: SourceFile
    path: Path
    """In the cache."""
    table: pa.Table
    """Its rows, or those of them that are in the sample."""
    left_out: tuple[LeftOut, ...] = ()
    """What `data.quarantine` took out of it."""
    later_pieces: tuple[Path, ...] = ()
    """Feedback is cached in pieces, of which `path` is the first."""


def is_streamed(source: PinnedSource, item: SourceFile) -> bool:
    """A data set on the Hub may hold terabytes, which no sample is worth reading through."""
    return source.spec.source == "hf" and source.spec.streaming and not Path(item.location).is_dir()


class SourceParser:
    """Parses one source's files into the cache. Each result depends on the file and the rules."""

    def __init__(self, source: PinnedSource, pins: SourcePins, store: Store, home: Home) -> None:
        spec, code = source.spec, source.transform
        self.source, self.store, self.cap = source, store, spec.max_samples
        is_hub = any(is_streamed(source, item) for item in source.listing.items)
        if source.field in pins.quarantine.unsampled and not is_hub:
            self.cap = None
        columns = {str(ours): theirs for ours, theirs in spec.columns.items()}
        self.hints = Hints(spec.split, tuple(columns.values()), spec.sample_by == "document")
        # Rows that are mixed in may be about anything, and the teacher writes none of them.
        generate = None if source.role == "mixed" else pins.generate
        if generate == "questions" and source.role != "own":
            generate = None
        self.hints = replace(
            self.hints, may_lack_answers=generate == "answers", passages=generate == "questions"
        )
        schema, strict = pins.answer_schema, source.role != "mixed"
        self.rules = ParseRules(
            kind=pins.kind,
            columns=columns,
            system_prompt=spec.system_prompt,
            id_column=spec.id_column,
            transform=load_pinned(code, f"{source.field}.transform") if code else None,
            slices=pins.slices if source.role == "own" else (),
            schema=SchemaRows(schema, strict=strict) if schema else None,
            generate=generate,
        )
        fields = spec.model_dump(mode="json", include=PARSING_FIELDS)
        transform = code and (code.reference, code.digest)
        self.settings = [pins.kind, pins.excluded_digest, fields, transform, self.rules.slices]
        if schema:
            self.settings += [{"schema": schema, "strict": strict}]
        if generate:
            self.settings += [{"generate": generate}]
        self.redactor = Redactor(pins.redaction, home) if pins.redaction else None
        self.has_labels = pins.has_labels and strict
        # A model takes every core by itself, and does not survive a fork.
        self.map: Callable[..., Iterator[Any]] = ordered_map
        if pins.redaction:
            self.settings += [
                {"redact": redaction_identity(pins.redaction), "labels": self.has_labels}
            ]
            self.map = map if pins.redaction.names else ordered_map

    def read(self, reporter: Reporter) -> list[ReadFile]:
        with redacted_errors(self.redactor):
            return self._read(reporter)

    def _read(self, reporter: Reporter) -> list[ReadFile]:
        items = self.source.listing.items
        new = [item for item in items if not self._is_cached(item)]
        if self.cap is None:
            self._require_room(new)
        if new and self.redactor:
            self.redactor.load()
        # Small files are spread over the cores whole; a large one batch by batch.
        small = [i for i in new if i.bytes < SMALL_FILE_BYTES and Path(i.location).is_file()]
        for done, _ in enumerate(self.map(partial(self._parse, reporter=Silence()), small), 1):
            reporter.progress(done, len(small), "files")
        paths = {item: self._parse(item, reporter) for item in items}
        tables = {item: joined([map_table(paths[item])]) for item in items}
        return [ReadFile(self.source, item, paths[item], tables[item]) for item in items]

    def _path(self, item: SourceFile) -> Path:
        suffix = type_suffix(item.name)
        key = hash_value([FORMAT, item.digest, suffix, self.cap, self.settings])[:32]
        # In a folder of its own: marking the file as used would look like damage to its hard links.
        return self.store.cache_folder(f"parsed/{key}") / f"{key}.arrow"

    def _is_cached(self, item: SourceFile) -> bool:
        try:
            map_table(self._path(item))
            if self.redactor:
                read_changes(self._path(item))
        except (OSError, pa.ArrowException):
            return False
        return True

    def _parse(self, item: SourceFile, reporter: Reporter) -> Path:
        path = self._path(item)
        if self._is_cached(item):
            return path
        batches = self._batches(item, reporter)
        try:
            kept = sample_of(batches, self.cap).to_batches() if self.cap else batches
            write_batches(path, SCHEMA, kept)
        except BadFileError as error:
            raise UnreadableFileError(error.at(item.location)) from None
        return path

    def _batches(self, item: SourceFile, reporter: Reporter) -> Iterator[pa.RecordBatch]:
        spec, done = self.source.spec, 0
        limit = self.cap if is_streamed(self.source, item) else None
        unread: list[str] = []
        hints = replace(self.hints, leave_out=unread.append)
        records: Any = SOURCES[spec.source].records(item, spec, hints, self.store)
        changes = []
        with closing(records):
            taken: Records = islice(records, limit)
            if self.redactor and hints.passages:
                taken = uncut(taken, Redactor.of_kinds(self.redactor.redaction.kinds))
            for batch, changed in self.map(self._parse_batch, _in_batches(taken)):
                yield batch
                changes += changed
                reporter.progress(done := done + batch.num_rows, limit, item.name)
        if self.redactor:
            write_changes(self._path(item), changes)
            unread[:] = self.redactor.texts(unread)
        if unread:
            write_atomically(self._path(item).with_name(UNREAD), "\n".join(dict.fromkeys(unread)))

    def _parse_batch(
        self, records: list[tuple[int, Any]]
    ) -> tuple[pa.RecordBatch, list[pa.RecordBatch]]:
        """The rows, and what redaction has changed in them."""
        if self.redactor:
            redacting = RowRedactor(
                self.redactor, self.rules, self.has_labels, self.source.is_feedback
            )
            rows, changes = redacting.parse(records)
            changed = [changes_batch(changes)]
        else:
            parse = parse_entry if self.source.is_feedback else parse_record
            rows = [row for line, each in records for row in parse(line, each, self.rules)]
            changed = []
        return pa.record_batch([*map(list, zip(*rows, strict=True))], schema=SCHEMA), changed

    def _require_room(self, items: list[SourceFile]) -> None:
        field, needed = self.source.field, STORED_COPIES * sum(item.bytes for item in items)
        if needed > (free := shutil.disk_usage(self.store.root).free):
            raise UsageError(
                f"{field} needs about {memory_text(needed)} in {self.store.root}, which has "
                f"{memory_text(free)} free. Set {field}.max_samples, or make room."
            )


def _in_batches(records: Records) -> Iterator[list[tuple[int, Any]]]:
    batch, size = [], 0
    for line, record in records:
        batch.append((line, record))
        values = record.values() if isinstance(record, dict) else [record]
        size += sum(len(value) for value in values if isinstance(value, str | bytes))
        if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
