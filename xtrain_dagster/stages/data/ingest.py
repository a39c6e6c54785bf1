"""Builds `source_rows`."""

import hashlib
import io
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from xtrain_dagster.base import markdown
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.files import link_file
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Reporter, Silence
from xtrain_dagster.personal_data.redaction import redaction_identity
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.arrow_files import map_table, write_batches
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_rows import excluded_rows, learn_old_ids, without_text
from xtrain_dagster.stages.data.feedback_files import with_usual_prompt, with_whole_logs
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.needless import without_needless
from xtrain_dagster.stages.data.parts import INDEX, SCHEMA, Part, Parts, joined, open_parts
from xtrain_dagster.stages.data.quarantine.record import file_name
from xtrain_dagster.stages.data.quarantine_rows import set_aside
from xtrain_dagster.stages.data.redacted_sources import require_whole_answers, summed_up
from xtrain_dagster.stages.data.redacting.changes import learn_both_ids
from xtrain_dagster.stages.data.redacting.clean_kinds import note_storing
from xtrain_dagster.stages.data.redacting.counts import counts_table, kinds_of
from xtrain_dagster.stages.data.refusals import (
    check_rows,
    left_out_notice,
    respelt_notice,
    unmatched_exclusions,
)
from xtrain_dagster.stages.data.sample import sampled
from xtrain_dagster.stages.data.source_parser import UNREAD, ReadFile, SourceParser, is_streamed
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourcePins
from xtrain_dagster.stages.data.sources.table import unheeded
from xtrain_dagster.stages.data.stages import SOURCE_ROWS, SourceInputs
from xtrain_dagster.stages.data.written import WrittenRows
from xtrain_dagster.store.entry import PAGE, Output
from xtrain_dagster.store.store import Store


def build(job: Job[SourcePins, SourceInputs], reporter: Reporter) -> Output:
    parts: list[Part] = []
    notices: list[str] = []
    dropped: Counter[str] = Counter()
    contents: list[object] = []
    exclusions = Exclusions.of(job.invocation.home, job.invocation.file.name, job.pins.excluded)
    read = read_sources(job.pins, job.invocation.store, exclusions, reporter)
    require_whole_answers(read, job.pins, job.recipe.data)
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
            elif source.spec.max_samples is None and not (each.left_out or source.is_feedback):
                link_file(each.path, job.out / stored)
            else:
                write_batches(job.out / stored, SCHEMA, each.table.to_batches())
            rows = each.table.num_rows
            label = file_name(source.field, each.item.name)
            parts.append(
                Part(
                    name=label,
                    source=source.field,
                    role=source.role,
                    stored=stored,
                    rows=rows,
                    is_feedback=source.is_feedback,
                )
            )
            # By what came out, for a forced reading may find more than the cache had.
            contents.append([label, _digest(each.table)])
            dropped.update(each.table["reason"].drop_null().to_pylist())
    Parts(parts=tuple(parts)).write(job.out / INDEX)
    notices += unmatched_exclusions(open_parts(job.out)[1], exclusions)
    shown = [(part.name, f"{part.rows:,}") for part in parts[-50:]]
    page = markdown.table(("File", "Rows"), shown)
    rows_read = sum(part.rows for part in parts)
    metrics = SourceMetrics(
        files=len(parts),
        rows_read=rows_read,
        rows_kept=rows_read - dropped.total(),
        dropped=dict(sorted(dropped.items())),
        kind=job.pins.kind,
    )
    if quarantined := tuple(out for each in read for out in each.left_out):
        metrics = metrics.model_copy(update={"quarantined": quarantined})
    if job.pins.redaction:
        replaced, more = summed_up(read, job.pins)
        metrics = metrics.model_copy(update={"replaced": replaced})
        notices, page = notices + more, f"{page}\n\n{counts_table(replaced)}"
        # The next stage redacts what the live release was accepted on.
        contents.append(redaction_identity(job.pins.redaction))
    (job.out / PAGE).write_text(page, "utf-8")
    return Output(
        # Names and lines matter to the next stage alone, which reports them for dropped rows.
        identity=hash_value(contents),
        metrics=metrics.as_json(),
        notices=tuple(notices),
    )


def parse_sources(
    pins: SourcePins, store: Store, exclusions: Exclusions, reporter: Reporter
) -> list[ReadFile]:
    """From the cache, or parsed into it. Neither keeps the text of an excluded row."""
    note_storing(exclusions.home, exclusions.recipe, kinds_of(pins.redaction))
    read: list[ReadFile] = []
    for source in pins.sources:
        read += SourceParser(
            with_usual_prompt(source, read, pins), pins, store, exclusions.home
        ).read(reporter)
    if exclusions.known:
        redacted = [each.path for each in read] if pins.redaction else []
        learn_old_ids(exclusions, store)
        learn_both_ids(exclusions, redacted)
        _exclude(read, exclusions)
        learn_both_ids(exclusions, redacted)  # Of the rows that were found by more than their id.
    return with_whole_logs(read, pins)


def read_sources(
    pins: SourcePins, store: Store, exclusions: Exclusions, reporter: Reporter
) -> list[ReadFile]:
    """The rows that a run takes: without those in quarantine, and those that no sample has."""
    read = parse_sources(pins, store, exclusions, reporter)
    set_aside(read, pins)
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


def _exclude(read: list[ReadFile], exclusions: Exclusions) -> None:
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
    what = "stopped the reading at" if is_streamed(source, files[0].item) else "took a sample of"
    return [f"{source.field}.max_samples {what} {cap:,} rows."]


def _unread(files: list[ReadFile], *, name_all: bool) -> list[str]:
    parts = []
    for each in files:
        if (note := each.path.with_name(UNREAD)).exists():
            lines = note.read_text("utf-8").splitlines()
            parts += [f"{part} in {each.item.name}" for part in lines]
    return [f"Not read: {', '.join(parts) if name_all else first_few(parts)}."] if parts else []


def _digest(table: pa.Table) -> str:
    """Of all but the text, for which the id stands, and the columns that were left out."""
    text, at = io.BytesIO(), table.schema.get_field_index("detail")
    causes = pc.if_else(table["reason"].is_valid(), table["detail"], None)
    table = table.set_column(at, "detail", causes)
    # A file that no teacher wrote in has the digest that it had before there were teachers.
    unused = ["teacher", "made_from"] if table["teacher"].null_count == table.num_rows else []
    csv.write_csv(table.drop_columns(["row", "passage", *unused]), text)
    return hashlib.sha256(text.getbuffer()).hexdigest()
