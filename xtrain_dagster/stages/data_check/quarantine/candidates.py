"""Today's files as the choice sees them, and the entries that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.ingest import parse_sources
from xtrain_dagster.stages.data.parts import joined
from xtrain_dagster.stages.data.quarantine.marks import Marks, contents_of, marks_of, write_marks
from xtrain_dagster.stages.data.quarantine.record import Cause, SetAside, file_name, marks_folder
from xtrain_dagster.stages.data.quarantine_earlier import (
    counted_rows,
    earlier_versions,
    overwritten,
)
from xtrain_dagster.stages.data.quarantine_pins import settings_of, stored_rows
from xtrain_dagster.stages.data.quarantine_rows import Mask, find_rows
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.refusals import has_reason
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourceFile, SourcePins
from xtrain_dagster.stages.data.written import is_waiting
from xtrain_dagster.stages.data_check.quarantine.known_rows import KnownRows
from xtrain_dagster.stages.data_check.quarantine.stages import ChoiceJob


@dataclass
class Candidate:
    file: ReadFile
    out: Mask
    """The records that are set aside already."""
    known: KnownRows | None

    @property
    def name(self) -> str:
        return file_name(self.file.source.field, self.file.item.name)

    @cached_property
    def new(self) -> Mask:
        """Those that could be. An excluded row must go on replacing its older versions."""
        could = ~self.out & ~has_reason(self.file.table, "excluded")
        return could & self.known.lacks(self.file) if self.known else could

    @cached_property
    def contents(self) -> Marks:
        return contents_of(self.file.table)

    def with_copies(self, rows: Mask) -> Mask:
        """The new ones of these, and every new record that repeats one."""
        return self.new & (rows | np.isin(self.contents, self.contents[rows & (self.contents > 0)]))

    @property
    def invalid(self) -> Mask:
        return has_reason(self.file.table, "invalid") & ~self.out

    @property
    def usable(self) -> Mask:
        table = self.file.table
        return (np.asarray(table["reason"].is_null(), bool) | is_waiting(table)) & ~self.out


class Choice(NamedTuple):
    candidate: Candidate
    rows: Mask
    """Its records that are to go."""
    cause: Cause
    text: str


class Chooser:
    def __init__(self, job: ChoiceJob, reporter: Reporter) -> None:
        self.invocation, self.reporter = job.invocation, reporter
        self.pins = job.pins.sources
        self.settings = settings_of(self.pins, job.invocation)
        live = next(iter(job.references), None)
        self.live = live.release.number if live else None
        self.known = KnownRows(live, self.pins, job.invocation) if live else None

    def candidates(self, pins: SourcePins) -> list[Candidate]:
        """Never of `data.eval_path`: the gate's evidence is not thinned out unasked."""
        home, store = self.invocation.home, self.invocation.store
        exclusions = Exclusions.of(home, self.invocation.file.name, pins.excluded)
        read = parse_sources(pins, store, exclusions, self.reporter)
        masks = zip(read, find_rows(read, pins.quarantine), strict=True)
        return [Candidate(f, out, self.known) for f, out in masks if f.source.role != "validation"]

    def whole_file(
        self, source: PinnedSource, item: SourceFile, cause: Cause, text: str
    ) -> list[SetAside]:
        """None for a file that the live release learnt from: its rows would be gone."""
        name = file_name(source.field, item.name)
        if self.known and name in self.known.files:
            return []
        about = [source.field, name if cause == "empty" else type_suffix(name), item.digest]
        return [self._entry(about, source, item, cause, text, 0)]

    def rows(self, choice: Choice, candidates: Sequence[Candidate]) -> SetAside | None:
        """None if they have overwritten rows of the live release that cannot be put back."""
        (candidate, rows, cause, text), file = choice, choice.candidate.file
        earlier, count = self._overwritten(choice, candidates)
        if count and not earlier:
            self.reporter.log(
                f"{candidate.name} is not set aside: it has overwritten {count:,} rows of release "
                f"{self.live}, and the store does not have those as the recipe reads them now."
            )
            return None
        if count:
            text = f"{text.rstrip('.')}. {count:,} rows stay as release {self.live} had them."
        marks = marks_of(file.table, is_feedback=file.source.is_feedback)[rows]
        about = np.unique(marks).tolist()
        entry = self._entry(about, file.source, file.item, cause, text, len(marks))
        folder = marks_folder(self.invocation.home, self.invocation.file.name)
        write_marks(folder, entry.id, marks, self._suspect(choice, candidates))
        return entry.model_copy(update={"earlier": earlier if count else None})

    def _suspect(self, choice: Choice, candidates: Sequence[Candidate]) -> Marks:
        """The contents that must stay out wherever they come, with 0 for the other records.

        Other faults are found again by counting, and so are a file's before a first release.
        """
        each = choice.candidate
        contents = each.contents[choice.rows]
        if choice.cause != "finding" or not (self.known or each.file.source.is_feedback):
            return np.zeros_like(contents)
        trusted = [
            other.contents[~other.new & ~other.out] if self.known else other.contents
            for other in candidates
            if self.known or not other.file.source.is_feedback
        ]
        return np.where(np.isin(contents, np.concatenate([contents[:0], *trusted])), 0, contents)

    def _overwritten(
        self, choice: Choice, candidates: Sequence[Candidate]
    ) -> tuple[str | None, int]:
        """The key of the `source_rows` that can give those rows back, and how many they are."""
        known, file = self.known, choice.candidate.file
        if known is None or file.source.is_feedback:
            return None, 0
        field, going = file.source.field, file.table.filter(choice.rows)
        staying = joined(
            each.file.table.filter(~(each.out | choice.rows if each.file is file else each.out))
            for each in candidates
            if each.file.source.field == field
        )
        key = known.live.release.entries["source_rows"]
        if known.reads_alike(field) and (path := stored_rows(key, self.pins, self.invocation)):
            earlier = earlier_versions(counted_rows(path, field), going, staying)
            is_peoples = earlier["teacher"].null_count == earlier.num_rows
            return key if is_peoples else None, earlier.num_rows
        if "origin" not in known.trained.column_names:
            return None, 0
        names = {each.name for each in candidates if each.file.source.field == field}
        trained = known.trained.filter(pc.field("file").isin(names))
        lines = overwritten(numbers(trained, "key"), numbers(trained, "origin"), going, staying)
        return None, int((lines >= 0).sum())

    def _entry(
        self, about: object, source: PinnedSource, item: SourceFile, cause: Cause, text: str, n: int
    ) -> SetAside:
        return SetAside(
            id=hash_value([about, self.settings])[:32],
            cause=cause,
            text=text if text.endswith((".", "?")) else f"{text}.",
            source=source.field,
            file=file_name(source.field, item.name),
            digest=item.digest,
            rows=n,
            since=datetime.now(UTC),
            settings=self.settings,
            live=self.live,
        )
