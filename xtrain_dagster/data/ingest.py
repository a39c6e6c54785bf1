"""Builds `source_rows`. A file that has been parsed under the same rules is not opened again."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster import markdown
from xtrain_dagster.data.arrow_files import map_table, write_batches
from xtrain_dagster.data.cache import cached_part
from xtrain_dagster.data.parallel import ordered_map
from xtrain_dagster.data.parse import Rules, parse_record
from xtrain_dagster.data.parts import INDEX, SCHEMA, Part, Parts, open_parts
from xtrain_dagster.data.readers.record import Hints, Records
from xtrain_dagster.data.readers.suffixes import type_suffix
from xtrain_dagster.data.refusals import check_rows, idle_exclusions
from xtrain_dagster.data.sources.pinned import Item, PinnedSource, SourcePins
from xtrain_dagster.data.sources.table import module_for, unheeded
from xtrain_dagster.data.transform import load_transform
from xtrain_dagster.data.values import BadFileError
from xtrain_dagster.errors import UsageError
from xtrain_dagster.files import link_file
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.pipeline.stage import Job, Reporter, Silence
from xtrain_dagster.store.entry import PAGE, Output
from xtrain_dagster.store.store import Store

FORMAT = 2
BATCH_ROWS = 4096
BATCH_CHARACTERS = 8 << 20
SMALL_FILE_BYTES = 4 << 20
STORED_COPIES = 3
"""Parsed rows, shards and tokens each take about the room of the source."""
PARSING_FIELDS = {"split", "hf_config", "columns", "id_column", "system_prompt", "sample_by"}


def build(job: Job[SourcePins], reporter: Reporter) -> Output:
    parts: list[Part] = []
    notices: list[str] = []
    dropped: Counter[str] = Counter()
    contents = []
    for source in job.pins.sources:
        reading = _Reading(source, job.pins, _rules(source, job.pins), job.launch.store)
        read, unread = _read_source(reading, reporter)
        tables = [(item.name, map_table(path)) for item, path in read]
        notices += [*source.listing.notices, *unread, *check_rows(tables, source, job.recipe)]
        notices += unheeded(source.field, source.spec) if source.role != "validation" else []
        for (_, path), (name, table) in zip(read, tables, strict=True):
            stored = f"part-{len(parts):05d}.arrow"
            link_file(path, job.out / stored)
            label = name if source.role == "own" else f"{source.field}:{name}"
            rows = table.num_rows
            parts.append(
                Part(name=label, source=source.field, role=source.role, stored=stored, rows=rows)
            )
            contents.append([label, path.stem])
            dropped.update(table["reason"].drop_null().to_pylist())
    Parts(parts=tuple(parts)).write(job.out / INDEX)
    notices += idle_exclusions(open_parts(job.out)[1], job.pins.excluded)
    shown = [(part.name, f"{part.rows:,}") for part in parts[-50:]]
    (job.out / PAGE).write_text(markdown.table(("File", "Rows"), shown), "utf-8")
    rows_read = sum(part.rows for part in parts)
    return Output(
        # Names and lines matter to the next stage alone, which reports them for dropped rows.
        identity=hash_value(contents),
        metrics={
            "files": len(parts),
            "rows_read": rows_read,
            "rows_kept": rows_read - dropped.total(),
            "dropped": dict(sorted(dropped.items())),
            "kind": job.pins.kind,
        },
        notices=tuple(notices),
    )


def parsed_parts(pins: SourcePins, store: Store) -> Iterator[Path]:
    """The files that `build` would gather, from the cache or parsed into it."""
    for source in pins.sources:
        read, _ = _read_source(_Reading(source, pins, _rules(source, pins), store), Silence())
        yield from (path for _, path in read)


@dataclass(frozen=True)
class _Reading:
    source: PinnedSource
    pins: SourcePins
    rules: Rules
    store: Store

    def path(self, item: Item, limit: int | None) -> Path:
        spec, code = self.source.spec, self.source.transform
        settings = spec.model_dump(mode="json", include=PARSING_FIELDS)
        transform = code and (code.reference, code.digest)
        rules = [self.pins.kind, self.pins.excluded_digest, settings, transform, self.rules.slices]
        return cached_part(self.store, [FORMAT, item.digest, type_suffix(item.name), limit, rules])

    def is_cached(self, item: Item, limit: int | None) -> bool:
        try:
            map_table(self.path(item, limit))
        except (OSError, pa.ArrowException):
            return False
        return True

    def parse(self, item: Item, limit: int | None = None, reporter: Reporter | None = None) -> Path:
        """One file's rows: a pure function of its content and the rules."""
        if self.is_cached(item, limit):
            return self.path(item, limit)
        spec = self.source.spec
        records: Any = module_for(spec).records(item, spec, self.rules.hints, self.store)

        def batches() -> Iterator[pa.RecordBatch]:
            done = 0
            with closing(records):
                work = partial(_parse_batch, rules=self.rules)
                for batch in ordered_map(work, _in_batches(islice(records, limit))):
                    yield batch
                    if reporter:
                        reporter.progress(done := done + batch.num_rows, limit, item.name)

        try:
            write_batches(self.path(item, limit), SCHEMA, batches())
        except BadFileError as error:
            raise UsageError(error.at(item.location)) from None
        return self.path(item, limit)


def _rules(source: PinnedSource, pins: SourcePins) -> Rules:
    spec, code = source.spec, source.transform
    columns = {str(ours): theirs for ours, theirs in spec.columns.items()}
    return Rules(
        kind=pins.kind,
        columns=columns,
        system_prompt=spec.system_prompt,
        id_column=spec.id_column,
        transform=load_transform(code, f"{source.field}.transform") if code else None,
        excluded=frozenset(pins.excluded),
        hints=Hints(spec.split, tuple(columns.values()), spec.sample_by == "document"),
        slices=pins.slices if source.role == "own" else (),
    )


def _read_source(
    reading: _Reading, reporter: Reporter
) -> tuple[list[tuple[Item, Path]], list[str]]:
    source, items = reading.source, reading.source.listing.items
    if (cap := source.spec.max_samples) is None:
        new = [item for item in items if not reading.is_cached(item, None)]
        _check_room(new, source, reading.store)
        # Small files are spread over the cores whole; a large one batch by batch.
        small = [i for i in new if i.bytes < SMALL_FILE_BYTES and Path(i.location).is_file()]
        for done, _ in enumerate(ordered_map(reading.parse, small), 1):
            reporter.progress(done, len(small), "files")
        return [(item, reading.parse(item, None, reporter)) for item in items], []
    groups = [[i for i in items if i.group == name] for name in sorted({i.group for i in items})]
    # With one group there is nothing to share out, so nothing needs counting first.
    sizes = [_read_capped(reading, g, cap, reporter)[1] if groups[1:] else cap for g in groups]
    paths: dict[Item, Path] = {}
    left = cap
    for rank, (size, group) in enumerate(
        sorted(zip(sizes, groups, strict=True), key=lambda p: p[0])
    ):
        read, count = _read_capped(
            reading, group, min(size, left // (len(groups) - rank)), reporter
        )
        paths, left = paths | read, left - count
    unread = [item.name for item in items if item not in paths]
    notice = f"{source.field}.max_samples stopped the reading at {cap:,} rows"
    if unread:
        notice += f" and left {len(unread)} newer files unread, from {unread[0]} on"
    return [(item, paths[item]) for item in items if item in paths], [f"{notice}."] * (left == 0)


def _read_capped(
    reading: _Reading, items: list[Item], cap: int, reporter: Reporter
) -> tuple[dict[Item, Path], int]:
    paths, count = {}, 0
    for item in items:
        if count >= cap:
            break
        paths[item] = reading.parse(item, cap - count, reporter)
        table = map_table(paths[item])
        # A preference pair that serves as feedback is one record and two rows.
        is_feedback = reading.pins.kind == "feedback"
        count += pc.count_distinct(table["line"]).as_py() if is_feedback else table.num_rows
    return paths, count


def _check_room(items: list[Item], source: PinnedSource, store: Store) -> None:
    needed = STORED_COPIES * sum(item.bytes for item in items)
    if needed > (free := shutil.disk_usage(store.root).free):
        raise UsageError(
            f"{source.field} needs about {needed / 2**30:,.1f} GiB in {store.root}, which has "
            f"{free / 2**30:,.1f} GiB free. Set {source.field}.max_samples, or make room."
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


def _parse_batch(records: list[tuple[int, Any]], rules: Rules) -> pa.RecordBatch:
    parsed = [each for line, record in records for each in parse_record(line, record, rules)]
    return pa.record_batch([*map(list, zip(*parsed, strict=True))], schema=SCHEMA)
