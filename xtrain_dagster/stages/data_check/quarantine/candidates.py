"""Today's files as the choice sees them, and the entries that are made of them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.ingest import parse_sources
from xtrain_dagster.stages.data.quarantine.marks import marks_of, write_marks
from xtrain_dagster.stages.data.quarantine.record import Cause, SetAside, file_name, marks_folder
from xtrain_dagster.stages.data.quarantine_pins import settings_of
from xtrain_dagster.stages.data.quarantine_rows import Mask, find_rows, has_reason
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

    @property
    def invalid(self) -> Mask:
        return has_reason(self.file.table, "invalid") & ~self.out

    @property
    def usable(self) -> Mask:
        table = self.file.table
        return (np.asarray(table["reason"].is_null(), bool) | is_waiting(table)) & ~self.out


class Chooser:
    def __init__(self, job: ChoiceJob, reporter: Reporter) -> None:
        self.invocation, self.reporter = job.invocation, reporter
        self.settings = settings_of(job.pins.sources, job.invocation)
        live = next(iter(job.references), None)
        self.live = live.release.number if live else None
        self.known = KnownRows(live, job.invocation.store) if live else None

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
        return [self._entry([source.field, name, item.digest], source, item, cause, text, 0)]

    def rows(self, candidate: Candidate, rows: Mask, cause: Cause, text: str) -> SetAside:
        file = candidate.file
        marks = np.unique(marks_of(file.table, is_feedback=file.source.is_feedback)[rows])
        entry = self._entry(marks.tolist(), file.source, file.item, cause, text, int(rows.sum()))
        write_marks(marks_folder(self.invocation.home, self.invocation.file.name), entry.id, marks)
        return entry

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
