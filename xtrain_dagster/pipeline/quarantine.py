"""`data.quarantine` in a run: checking the data ahead, until what is left of it passes.

It happens before the first asset has a result, so each asset is materialised once, with the rest.
"""

import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.stage import Execute, Job, Pins, Stage
from xtrain_dagster.pipeline.gates import Gates
from xtrain_dagster.releases.findings import Finding
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.quarantine.record import (
    file_name,
    forget_entries,
    read_entries,
    told_note,
    write_entries,
)
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile, described
from xtrain_dagster.stages.data.quarantine_pins import current, standing, without
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data_check.quarantine.stages import CHOICE, Chosen, Suspicions
from xtrain_dagster.stages.data_check.stages import DATA_CHECK
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS, WritingPins
from xtrain_dagster.stages.generate.teacher_stage import TEACHER_ANSWERS, TeacherPins
from xtrain_dagster.store.entry import Entry

CAREFUL_ROUNDS = 10
"""Each sets the worst file aside, and asks the live model once. Later ones take all at fault."""
READERS = (WRITTEN_ROWS.name, SOURCE_ROWS.name)

Obtain = Callable[[Stage[Pins], Execute], tuple[Entry, bool]]


class Screening:
    def __init__(self, run: Builder, gates: Gates, obtain: Obtain) -> None:
        """`obtain` answers no finding, as the run's own does."""
        self.run, self.gates, self.obtain = run, gates, obtain
        self.invocation, self.consent = run.invocation, gates.consent
        self.home, self.recipe = run.invocation.home, run.invocation.file.name
        self.is_done = False
        self.built: set[str] = set()
        """The keys of what was built ahead."""
        self.failures: dict[str, XtrainError] = {}
        """By stage, for the run to raise when it gets there."""

    @property
    def sources(self) -> SourcePins:
        pins = self.run.pins[SOURCE_ROWS.name]
        assert isinstance(pins, SourcePins)
        return pins

    def files(self) -> list[QuarantinedFile]:
        """What this run leaves out. Rows are known only once `source_rows` is."""
        rows = self.run.entries.get(SOURCE_ROWS.name)
        in_part = SourceMetrics.of(rows).quarantined if rows else ()
        left_out = [*self.sources.quarantine.unread, *in_part]
        entries = read_entries(self.home, self.recipe) if left_out else {}
        return described(left_out, entries, self.recipe)

    def due(self) -> list[str]:
        """For a plan: the files that a stored check names, and that no run has dealt with."""
        check = self.run.find(DATA_CHECK) if DATA_CHECK.name in self.run.pins else None
        if check is None or self._tried(check) in self.consent.earlier:
            return []
        return sorted({name for each in self.consent.open_findings(check) for name in each.files})

    def settle(self, execute: Execute) -> None:
        self.is_done = True
        self._read(execute)
        if DATA_CHECK.name not in self.run.pins:
            return
        # With accepted rows still out, so that what has come since is judged by itself.
        self._pin(accepted_too=True)
        findings, rounds = self._check(execute), 0
        while self._set_aside_for(findings, execute, worst_only=rounds < CAREFUL_ROUNDS):
            findings, rounds = self._check(execute), rounds + 1
        self._forget_mended()
        if self._pin(accepted_too=True):
            findings = self._check(execute)
        is_answered = all(map(self.consent.accepts_finding, findings))
        self._let_in(execute, is_sound=is_answered and not self.failures)
        self.run.obtained.discard(DATA_CHECK.name)  # The run itself answers what is left.
        self.consent.has_set_aside = any(each.cause == "finding" for each in self.files())
        if check := self.run.entries.get(DATA_CHECK.name):
            left = self.consent.open_findings(check)
            if left:
                self.consent.refusals.note(self._tried(check), "")
            if all(map(self.consent.takes, left)):
                self._stopped.unlink(missing_ok=True)
            else:
                write_atomically(self._stopped, "")

    @property
    def _stopped(self) -> Path:
        """It exists if the last check ended at findings. `--accept-data` then answers those."""
        return self.home.recipes / self.recipe / "stopped_at_findings"

    def _read(self, execute: Execute) -> None:
        """What could not be read is tried again: a transform or a disk may have been at fault."""
        entries = standing(self.sources, self.invocation)
        held = [each for each in entries if not each.accepted and each.cause != "unreadable"]
        again = without(self.sources, held, self.invocation)
        is_new = SOURCE_ROWS.name in self.run.force or not self.run.find(SOURCE_ROWS)
        if not is_new and again.quarantine.unread == self.sources.quarantine.unread:
            return
        if (chosen := self._choose(Suspicions(sources=again), execute)) is not None:
            failed = {each.id for each in entries if each.cause == "unreadable"}
            forget_entries(self.home, self.recipe, failed - chosen)
            self._pin(accepted_too=False)

    def _check(self, execute: Execute) -> list[Finding]:
        self.failures.clear()
        for stage in self.run.lineage([DATA_CHECK.name]):
            try:
                entry, built = self.obtain(stage, execute)
            except XtrainError as error:
                self.failures[stage.name] = error
                return []
            if built:
                self.built.add(entry.manifest.key)
        return self.consent.open_findings(entry)

    def _set_aside_for(
        self, findings: Sequence[Finding], execute: Execute, *, worst_only: bool
    ) -> bool:
        """Whether anything was. Without a live release, an error's rows are as new as any."""
        named = [each for each in findings if each.files and not self.consent.accepts_finding(each)]
        pins = Suspicions(sources=self.sources, findings=(*named,), worst_only=worst_only)
        for error in self.failures.values():
            if self.gates.releases.live and SOURCE_ROWS.name in self.run.entries:
                pins = pins.model_copy(update={"error": str(error), "refused": error.rows})
        is_chosen = bool((pins.findings or pins.refused) and self._choose(pins, execute))
        return is_chosen and self._pin(accepted_too=True)

    def _choose(self, pins: Suspicions, execute: Execute) -> set[str] | None:
        """Records what is to go, and gives its ids. None if nothing tells which rows are new."""
        releases, store = self.gates.releases, self.invocation.store
        live = releases.live and self.gates.registry.reference(
            "live", releases.live, releases.state, store
        )
        if live and live.damage:
            return None
        name = f"{CHOICE.name}-{uuid.uuid4().hex[:12]}"
        out, references = store.root / "scratch" / name, (live,) if live else ()
        with store.lock(name):
            out.mkdir(parents=True)
            try:
                job = Job(self.invocation, pins, Inputs({}), name, out, references=references)
                chosen = Chosen.of(execute(CHOICE, job)).entries
            finally:
                shutil.rmtree(out, ignore_errors=True)
        known = read_entries(self.home, self.recipe)
        for each in chosen:
            before = known.get(each.id, each)
            kept = {"since": before.since, "accepted": before.accepted}
            write_entries(self.home, self.recipe, [each.model_copy(update=kept)])
        return {each.id for each in chosen}

    def _forget_mended(self) -> None:
        """Suspect rows whose file is only gone are kept out of later ones."""
        if SOURCE_ROWS.name not in self.run.entries:
            return
        sources, out = self.sources.sources, {each.id for each in self.files()}
        names = {file_name(s.field, item.name) for s in sources for item in s.listing.items}
        idle = [each for each in standing(self.sources, self.invocation) if each.id not in out]
        for each in idle:
            told_note(self.home, self.recipe, each.id).unlink(missing_ok=True)
        mended = {e.id for e in idle if e.cause != "finding" or e.file in names}
        entries = read_entries(self.home, self.recipe)
        outdated = entries.keys() - {each.id for each in current(self.invocation)}
        forget_entries(
            self.home, self.recipe, {id_ for id_ in mended | outdated if not entries[id_].accepted}
        )

    def _let_in(self, execute: Execute, *, is_sound: bool) -> None:
        """Where all else is sound, whatever is found now is owed to what has been accepted."""
        entries = read_entries(self.home, self.recipe)
        out = [entries[each.id] for each in self.files()]
        self.consent.only_what_was_seen |= bool(out)
        suspect = [each for each in out if each.cause == "finding" and not each.accepted]
        is_meant = not self._stopped.exists()
        accepted = [each for each in suspect if is_meant and self.consent.accepts(each.id)]
        for each in suspect:
            self.consent.note_refused(each.id)
        if accepted:
            update = {"accepted": True}
            write_entries(self.home, self.recipe, (e.model_copy(update=update) for e in accepted))
        if not self._pin(accepted_too=False):
            return
        findings = self._check(execute)
        if is_sound and (accepted or any(each.accepted for each in out)):
            self.consent.accept(findings)

    def _pin(self, *, accepted_too: bool) -> bool:
        """The same frozen data, under the record as it is now. Whether that changes anything."""
        entries = standing(self.sources, self.invocation)
        held = [each for each in entries if accepted_too or not each.accepted]
        if (sources := without(self.sources, held, self.invocation)) == self.sources:
            return False
        pins = self.run.pins
        pins[SOURCE_ROWS.name] = sources
        if isinstance(writing := pins.get(WRITTEN_ROWS.name), WritingPins):
            pins[WRITTEN_ROWS.name] = writing = writing.model_copy(update={"sources": sources})
            if isinstance(teacher := pins.get(TEACHER_ANSWERS.name), TeacherPins):
                pins[TEACHER_ANSWERS.name] = teacher.model_copy(update={"writing": writing})
        self.run.entries.clear()
        self.run.obtained.clear()
        return True

    def _tried(self, check: Entry) -> str:
        """The note that setting aside does not help against this check's findings."""
        return f"quarantine-{check.manifest.key}"
