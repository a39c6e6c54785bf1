"""Builds `written_rows`: the teacher is asked for each record that waits."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter, Silence
from xtrain_dagster.stages.asking.request import Spending
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.asking.shares import Share
from xtrain_dagster.stages.data.arrow_files import Gather, map_table, write_batches
from xtrain_dagster.stages.data.asked_rows import note_asked
from xtrain_dagster.stages.data.document_ids import note_documents
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_rows import without_excluded
from xtrain_dagster.stages.data.ingest import read_sources
from xtrain_dagster.stages.data.parse import Parsed, with_row
from xtrain_dagster.stages.data.parts import SCHEMA
from xtrain_dagster.stages.data.redacted_sources import require_whole_answers
from xtrain_dagster.stages.data.refusals import check_rows, left_out_notice
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.values import BadFileError, BadRowError
from xtrain_dagster.stages.data.written import UNWRITTEN, WRITTEN, is_waiting
from xtrain_dagster.stages.generate import outcome
from xtrain_dagster.stages.generate.examples import Answered
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS, WritingJob, WritingPins
from xtrain_dagster.stages.generate.writer import CAUSES, WRITERS, Waiting, Writer, Written
from xtrain_dagster.store.entry import PAGE, Output

BATCH_ROWS = 512


class Backlog:
    """The records that wait, each once. Their text stays on disk until it is asked for."""

    def __init__(self, files: list[ReadFile]) -> None:
        self.files = files
        self.ids: dict[str, list[str]] = {}
        """Those of each file, with any that an earlier file has too."""
        self._first: list[list[int]] = []
        seen: set[str] = set()
        for each in files:
            positions = np.flatnonzero(is_waiting(each.table))
            ids = each.table["id"].take(positions).to_pylist()
            self.ids.setdefault(each.item.name, []).extend(ids)
            self._first.append([])
            for position, row_id in zip(positions.tolist(), ids, strict=True):
                if row_id not in seen:
                    seen.add(row_id)
                    self._first[-1].append(position)
        self.count = len(seen)

    def __iter__(self) -> Iterator[Waiting]:
        for each, positions in zip(self.files, self._first, strict=True):
            contents = Gather(each.table.select(["id", "row"]))
            for start in range(0, len(positions), BATCH_ROWS):
                rows = rows_in(contents.take(positions[start : start + BATCH_ROWS]))
                yield from (Waiting(row, each.item.name) for row in rows)


def build(job: WritingJob, reporter: Reporter) -> Output:
    invocation, pins, path = job.invocation, job.pins, job.out / WRITTEN
    files = read_files(invocation, pins, reporter)
    backlog, teacher = Backlog(files), Respondent(pins.teacher, invocation, reporter)
    notices = []
    if backlog.count:
        note_asked(invocation.home, invocation.file.name, (each.table for each in files))
        notices += _write(job, _writer(invocation, pins, files), backlog, teacher, path)
        note_asked(invocation.home, invocation.file.name, [map_table(path)])
    else:
        write_batches(path, SCHEMA, [])
        notices.append("No prompt or passage waits for the teacher, so it was asked nothing.")
    exclusions = _exclusions(invocation, pins)
    if exclusions.known:
        kept = without_excluded(map_table(path), exclusions, invocation.store)
        write_batches(path, SCHEMA, kept.to_batches())
    table = map_table(path)
    metrics = outcome.metrics_of(table, pins.teacher.name, backlog.count, teacher.spent)
    notices += outcome.unwritten_notice(metrics)
    if pins.sources.generate == "questions":
        notices += outcome.barren_documents(table, backlog.ids)
    (job.out / PAGE).write_text(outcome.page(table, metrics), "utf-8")
    return Output(identity=_identity(table), metrics=metrics.as_json(), notices=tuple(notices))


def read_files(invocation: Invocation, pins: WritingPins, reporter: Reporter) -> list[ReadFile]:
    """Refuses what `source_rows` would, and logs what it leaves out, before anything is paid."""
    files = read_sources(pins.sources, invocation.store, _exclusions(invocation, pins), reporter)
    require_whole_answers(files, pins.sources, invocation.recipe.data)
    for source in pins.sources.sources:
        tables = [(each.item.name, each.table) for each in files if each.source is source]
        for notice in check_rows(tables, source, invocation.recipe):
            reporter.log(notice)
        for notice in left_out_notice(tables, source):
            reporter.log(notice)
    return files


def estimate(invocation: Invocation, pins: WritingPins, *, is_forced: bool = False) -> Spending:
    """What a build would take. Nothing is asked."""
    files = read_files(invocation, pins, Silence())
    if not (backlog := Backlog(files)).count:
        return Spending()
    requests = _writer(invocation, pins, files).requests(backlog)
    teacher = Respondent(pins.teacher, invocation, Silence(), retry_failed=is_forced)
    return teacher.estimate(requests)


def shares(run: Builder) -> list[Share]:
    pins = run.pins[WRITTEN_ROWS.name]
    assert isinstance(pins, WritingPins)
    spending = estimate(run.invocation, pins, is_forced=WRITTEN_ROWS.name in run.force)
    return [Share("teacher", "written rows", spending, " ".join(outcome.repeated_notice(spending)))]


def _writer(invocation: Invocation, pins: WritingPins, files: list[ReadFile]) -> Writer:
    return WRITERS[str(pins.sources.generate)](invocation, pins, files)


def _exclusions(invocation: Invocation, pins: WritingPins) -> Exclusions:
    return Exclusions.of(invocation.home, invocation.file.name, pins.sources.excluded)


def _write(
    job: WritingJob, writer: Writer, backlog: Backlog, teacher: Respondent, path: Path
) -> list[str]:
    invocation, pins = job.invocation, job.pins
    expected = teacher.estimate(writer.requests(backlog))
    teacher.require_budget(expected)
    total = backlog.count
    if pins.sources.generate == "answers":
        own = (each.table for each in backlog.files if each.source.role == "own")
        total += sum(table["reason"].null_count for table in own)
    if pins.sources.generate == "questions":
        passages = ((name, each) for name, ids in backlog.ids.items() for each in ids)
        note_documents(invocation.home, invocation.file.name, passages)
    text = pins.sources.answer_schema
    schema = SchemaRows(text, strict=True, like=Answered(backlog.files).replies()) if text else None
    with teacher:
        written = writer.write(backlog, backlog.count, teacher)
        records = (_record(each, pins.teacher.name, schema) for each in written)
        limited = outcome.within_limit(records, total, expected.requests, writer.most_unwritten)
        write_batches(path, SCHEMA, _in_batches(limited))
    return [*outcome.repeated_notice(expected), *writer.notices]


def _record(written: Written, teacher: str, schema: SchemaRows | None) -> Parsed:
    """Its line and its key are those of the record that waited, which `source_rows` has."""
    start, why_not = Parsed(0, teacher=teacher, made_from=written.made_from), written.why_not
    if written.row:
        try:
            row = schema.held(written.row) if schema else written.row
            return with_row(start._replace(passage=written.passage), row, None)
        except (BadRowError, BadFileError):  # Its words may quote the reply.
            why_not = CAUSES["unreadable"]
    return start._replace(id=written.made_from, reason=UNWRITTEN, detail=why_not)


def _in_batches(records: Iterable[Parsed]) -> Iterator[pa.RecordBatch]:
    records = iter(records)
    while batch := [*islice(records, BATCH_ROWS)]:
        yield pa.record_batch([*map(list, zip(*batch, strict=True))], schema=SCHEMA)


def _identity(table: pa.Table) -> str:
    """Ids stand for the text of a row and of its passage."""
    digest = hashlib.sha256()
    for batch in table.select(["made_from", "id", "reason", "detail", "teacher"]).to_batches():
        for record in batch.to_pylist():
            digest.update(repr([*record.values()]).encode())
    return digest.hexdigest()
