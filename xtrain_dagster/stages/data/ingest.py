"""Builds `source_rows`. A file that has been parsed under the same rules is not opened again."""

import hashlib
import io
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from xtrain_dagster.base import markdown
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import link_file, write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import first_few, memory_text
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Reporter, Silence
from xtrain_dagster.recipe.functions import load_pinned
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.arrow_files import map_table, write_batches
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_rows import excluded_rows, learn_old_ids, without_text
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.needless import without_needless
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.data.parts import INDEX, SCHEMA, Part, Parts, joined, open_parts
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.refusals import (
    check_rows,
    left_out_notice,
    respelt_notice,
    unmatched_exclusions,
)
from xtrain_dagster.stages.data.sample import sample_of, sampled
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourceFile, SourcePins
from xtrain_dagster.stages.data.sources.table import SOURCES, unheeded
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, SourceInputs
from xtrain_dagster.stages.data.values import BadFileError
from xtrain_dagster.stages.data.written import WrittenRows
from xtrain_dagster.store.entry import PAGE, Output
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


def build(job: Job[SourcePins, SourceInputs], reporter: Reporter) -> Output:
    parts: list[Part] = []
    notices: list[str] = []
    dropped: Counter[str] = Counter()
    contents = []
    exclusions = Exclusions.of(job.invocation.home, job.invocation.file.name, job.pins.excluded)
    read = read_sources(job.pins, job.invocation.store, exclusions, reporter)
    written = WrittenRows(job.inputs.written_rows.path) if job.inputs.written_rows else None
    for source in job.pins.sources:
        files = [each for each in read if each.source is source]
        tables = [(each.item.name, each.table) for each in files]
        notices += [*source.listing.notices, *_capped(source, files)]
        notices += check_rows(tables, source, job.recipe)
        notices += left_out_notice(tables, source) + respelt_notice(tables, source)
        notices += _unread(files, name_all=job.pins.generate == "questions")
        if source.role != "validation":
            notices += unheeded(source.field, source.spec)
        for each in files:
            stored = f"part-{len(parts):05d}.arrow"
            if written:
                write_batches(job.out / stored, SCHEMA, written.put_into(each.table))
                each.table = map_table(job.out / stored)
            elif source.spec.max_samples is None:
                link_file(each.path, job.out / stored)
            else:
                write_batches(job.out / stored, SCHEMA, each.table.to_batches())
            rows = each.table.num_rows
            is_main = source.field == "data"
            label = each.item.name if is_main else f"{source.field}:{each.item.name}"
            parts.append(
                Part(
                    name=label,
                    source=source.field,
                    role=source.role,
                    stored=stored,
                    rows=rows,
                    is_feedback=str(source.spec.source) == "feedback",
                )
            )
            # By what came out, for a forced reading may find more than the cache had.
            contents.append([label, _digest(each.table)])
            dropped.update(each.table["reason"].drop_null().to_pylist())
    Parts(parts=tuple(parts)).write(job.out / INDEX)
    notices += unmatched_exclusions(open_parts(job.out)[1], exclusions)
    shown = [(part.name, f"{part.rows:,}") for part in parts[-50:]]
    (job.out / PAGE).write_text(markdown.table(("File", "Rows"), shown), "utf-8")
    rows_read = sum(part.rows for part in parts)
    return Output(
        # Names and lines matter to the next stage alone, which reports them for dropped rows.
        identity=hash_value(contents),
        metrics=SourceMetrics(
            files=len(parts),
            rows_read=rows_read,
            rows_kept=rows_read - dropped.total(),
            dropped=dict(sorted(dropped.items())),
            kind=job.pins.kind,
        ).as_json(),
        notices=tuple(notices),
    )


@dataclass
class ReadFile:
    source: PinnedSource
    item: SourceFile
    path: Path
    """In the cache."""
    table: pa.Table
    """Its rows, or those of them that are in the sample."""


def read_sources(
    pins: SourcePins, store: Store, exclusions: Exclusions, reporter: Reporter
) -> list[ReadFile]:
    """From the cache, or parsed into it. Neither keeps the text of an excluded row."""
    read = []
    for source in pins.sources:
        read += _SourceParser(source, pins, store).read(reporter)
    if exclusions.known:
        _exclude(read, exclusions, store)
    for source in pins.sources:
        if cap := source.spec.max_samples:
            _sample([each for each in read if each.source is source], cap)
    if pins.generate == "answers":
        asked = [each for each in read if each.source.role != "mixed"]
        tables = without_needless([(each.item.name, each.table) for each in asked])
        for each, table in zip(asked, tables, strict=True):
            each.table = table
    return read


def read_now(file: RecipeFile, home: Home) -> tuple[SourcePins, list[ReadFile]]:
    """Outside a run. What it parses stays in the cache for the next one."""
    store = Store(home.store)
    pins = SOURCE_ROWS.pin(Invocation(file, home, store, Device(kind="cpu", name="any")))
    return pins, read_sources(pins, store, Exclusions.of(home, file.name, pins.excluded), Silence())


def _exclude(read: list[ReadFile], exclusions: Exclusions, store: Store) -> None:
    learn_old_ids(exclusions, store)
    found, start = excluded_rows(joined(each.table for each in read), exclusions), 0
    for each in read:
        size = each.table.num_rows
        if own := {at - start: why for at, why in found.items() if 0 <= at - start < size}:
            write_batches(each.path, SCHEMA, without_text(each.table, own).to_batches())
            each.table = map_table(each.path)
        start += size


def _sample(files: list[ReadFile], cap: int) -> None:
    """Shared evenly among the groups, and what a small one leaves goes to the others."""
    groups = [[f for f in files if f.item.group == name] for name in {f.item.group for f in files}]
    groups.sort(key=lambda group: (_records(group), group[0].item.group))
    for rank, group in enumerate(groups):
        tables = sampled([each.table for each in group], cap // (len(groups) - rank))
        for each, table in zip(group, tables, strict=True):
            each.table = table
        cap -= _records(group)


def _records(files: list[ReadFile]) -> int:
    """A preference pair that serves as feedback is one record and two rows."""
    return sum(pc.count_distinct(each.table["line"]).as_py() for each in files)


def _capped(source: PinnedSource, files: list[ReadFile]) -> list[str]:
    if (cap := source.spec.max_samples) is None or _records(files) < cap:
        return []
    what = "stopped the reading at" if _is_streamed(source, files[0].item) else "took a sample of"
    return [f"{source.field}.max_samples {what} {cap:,} rows."]


def _unread(files: list[ReadFile], *, name_all: bool) -> list[str]:
    parts = []
    for each in files:
        if (note := each.path.with_name(UNREAD)).exists():
            lines = note.read_text("utf-8").splitlines()
            parts += [f"{part} in {each.item.name}" for part in lines]
    return [f"Not read: {', '.join(parts) if name_all else first_few(parts)}."] if parts else []


def _is_streamed(source: PinnedSource, item: SourceFile) -> bool:
    """A data set on the Hub may hold terabytes, which no sample is worth reading through."""
    return source.spec.source == "hf" and source.spec.streaming and not Path(item.location).is_dir()


def _digest(table: pa.Table) -> str:
    """Of all but the text, for which the id stands, and the columns that were left out."""
    text, at = io.BytesIO(), table.schema.get_field_index("detail")
    causes = pc.if_else(table["reason"].is_valid(), table["detail"], None)
    table = table.set_column(at, "detail", causes)
    # A file that no teacher wrote in has the digest that it had before there were teachers.
    unused = ["teacher", "made_from"] if table["teacher"].null_count == table.num_rows else []
    csv.write_csv(table.drop_columns(["row", "passage", *unused]), text)
    return hashlib.sha256(text.getbuffer()).hexdigest()


class _SourceParser:
    """Parses one source's files into the cache. Each result depends on the file and the rules."""

    def __init__(self, source: PinnedSource, pins: SourcePins, store: Store) -> None:
        spec, code = source.spec, source.transform
        self.source, self.store, self.cap = source, store, spec.max_samples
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

    def read(self, reporter: Reporter) -> list[ReadFile]:
        items = self.source.listing.items
        new = [item for item in items if not self._is_cached(item)]
        if self.cap is None:
            self._require_room(new)
        # Small files are spread over the cores whole; a large one batch by batch.
        small = [i for i in new if i.bytes < SMALL_FILE_BYTES and Path(i.location).is_file()]
        for done, _ in enumerate(ordered_map(partial(self._parse, reporter=Silence()), small), 1):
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
            raise UsageError(error.at(item.location)) from None
        return path

    def _batches(self, item: SourceFile, reporter: Reporter) -> Iterator[pa.RecordBatch]:
        spec, done = self.source.spec, 0
        limit = self.cap if _is_streamed(self.source, item) else None
        unread: list[str] = []
        hints = replace(self.hints, leave_out=unread.append)
        records: Any = SOURCES[spec.source].records(item, spec, hints, self.store)
        with closing(records):
            for batch in ordered_map(self._parse_batch, _in_batches(islice(records, limit))):
                yield batch
                reporter.progress(done := done + batch.num_rows, limit, item.name)
        if unread:
            write_atomically(self._path(item).with_name(UNREAD), "\n".join(dict.fromkeys(unread)))

    def _parse_batch(self, records: list[tuple[int, Any]]) -> pa.RecordBatch:
        rows = [each for line, record in records for each in parse_record(line, record, self.rules)]
        return pa.record_batch([*map(list, zip(*rows, strict=True))], schema=SCHEMA)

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
