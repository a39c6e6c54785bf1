"""One run of one recipe: the core's builder, with the gates, warm starts and releases."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.replay import Replay
from xtrain_dagster.core.stage import AnyJob, Execute, Pins, Result, Silence, Stage, run_build
from xtrain_dagster.pipeline.gates import Gates
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.quarantine import READERS, Screening
from xtrain_dagster.pipeline.unredacted.note import note_redaction
from xtrain_dagster.pipeline.warm_start import Start, StartChoice, note_refusal
from xtrain_dagster.releases.release import Parent
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.publish.assembly import ReleaseDraft
from xtrain_dagster.stages.publish.sender import Sender
from xtrain_dagster.store.entry import Entry, Ingredients, Output


class Run(Builder):
    def __init__(
        self, invocation: Invocation, targets: Iterable[str], force: Iterable[str] = ()
    ) -> None:
        self.replay = replay = invocation if isinstance(invocation, Replay) else None
        self.gates = Gates(self, invocation)
        pins, entries = (replay.pins, replay.entries) if replay else ({}, {})
        super().__init__(STAGES, invocation, targets, force, pins=pins, entries=entries)
        self.start: Start | None = None
        """Known once the inputs of training are."""
        self.warm_start_refused = False
        self.screening: Screening | None = None
        if invocation.recipe.data.quarantine and SOURCE_ROWS.name in self.pins and not replay:
            self.screening = Screening(self, self.gates, super().obtain)

    @property
    def quarantined(self) -> tuple[QuarantinedFile, ...]:
        return (*self.screening.files(),) if self.screening else ()

    def materialize(self, name: str, execute: Execute, sender: Sender | None = None) -> Result:
        stage, recipe = STAGES[name], self.invocation.recipe
        if reason := stage.skip(recipe):
            self.gates.require_passes(stage, execute)
            return Result("skipped", Output(identity="skipped", notices=(reason,)))
        if stage.releases:
            draft = self._draft(stage, execute)
            return resolve_name(stage.build)(draft, sender or Sender(Silence()))
        if stage.judges:
            self.gates.accept_new_test(stage, execute)
        unredacted = note_redaction(self.invocation)
        if self.screening and name in READERS and not self.screening.is_done:
            self.screening.settle(execute)
        entry, built = self.obtain(stage, execute)
        if stage.copy:
            self._write_copy(entry, *stage.copy)
        output, notices = entry.manifest.output, []
        if built and name in self.repaired:
            notices.append("The stored result was damaged, and was built again.")
        if stage is SOURCE_ROWS:
            notices += [*unredacted, *(each.sentence() for each in self.quarantined)]
        if stage.trains and self.start and self.start.why_full:
            notices.append(f"This is a full retrain, because {self.start.why_full}.")
        if (check := STAGES.check_of(name)) and check.name in self.pins:
            notices += self.obtain(check, execute)[0].manifest.output.notices
        if stage.judges and (objection := self.gates.decision([name]).objection):
            self.gates.consent.note(objection)
            if self.start and self.parent:
                note_refusal(self.invocation, self.start.ingredients.key)
                self.warm_start_refused = True
        output = output.model_copy(update={"notices": (*notices, *output.notices)})
        return Result("built" if built else "reused", output, entry.path)

    @property
    def parent(self) -> Parent | None:
        if not self.start:
            return None
        if self.replay:
            return self.replay.parent
        training = self.start.training
        release = self.gates.releases.numbered(training.parent)
        if not release or training.warm_start is None:
            return None
        return self.gates.registry.parent(release, training.warm_start)

    def ingredients(self, stage: Stage[Pins]) -> Ingredients | None:
        if (asked := super().ingredients(stage)) is None:
            return None
        if stage.trains:
            self.start = self.start or StartChoice(self, self.gates, asked).choose()
            return self.start.ingredients
        if stage.serves == "bundle":
            return self.gates.with_calibration(stage, asked)
        if stage.records_run and (reason := self.gates.override_reason(stage)):
            return asked.also_pinning({"the reason for the override": reason})
        return self.gates.with_references(stage, asked) if stage.consults else asked

    def inputs(self, stage: Stage[Pins], execute: Execute) -> dict[str, Entry]:
        self.gates.require_passes(stage, execute)
        inputs = super().inputs(stage, execute)
        exports = "quantized_weights" in self.pins and self.invocation.recipe.quantize.is_gguf
        if stage.trains and exports and not self.replay:
            check = resolve_name("xtrain_dagster.stages.quantize.gguf.checks:check_saved_template")
            check(self.invocation, inputs["token_shards"].path)
        return inputs

    def job(self, stage: Stage[Pins], inputs: Mapping[str, Entry], key: str, out: Path) -> AnyJob:
        return replace(
            super().job(stage, inputs, key, out),
            references=self.gates.references.get(stage.name, ()),
            override_reason=self.gates.override_reason(stage),
            parent=self.parent,
        )

    def obtain(self, stage: Stage[Pins], execute: Execute) -> tuple[Entry, bool]:
        is_first = stage.name not in self.obtained
        if self.screening and stage.name in self.screening.failures:
            raise self.screening.failures[stage.name]
        entry, built = super().obtain(stage, execute)
        built |= bool(self.screening and entry.manifest.key in self.screening.built)
        if stage.checks and is_first:
            self.gates.consent.answer_findings(entry)
        return entry, built

    def _write_copy(self, entry: Entry, name: str, field: str) -> None:
        target = attrgetter(field)(self.invocation.recipe)
        try:
            write_atomically(target.expanduser(), (entry.path / name).read_bytes())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it names no file"
            raise UsageError(f"{field}: cannot write {target}: {cause}.") from None

    def _draft(self, stage: Stage[Pins], execute: Execute) -> ReleaseDraft:
        def build_again(name: str) -> None:
            self.force.add(name)
            self.materialize(name, lambda each, job: run_build(each.build, job, Silence()))

        self.inputs(stage, execute)
        assert self.start is not None, "the inputs of training have been found"
        gates = self.gates
        return ReleaseDraft(
            invocation=self.invocation,
            state=gates.releases.state,
            entries=self.entries,
            candidate=gates.candidate(STAGES.needs(stage)),
            verdicts={gate.name: gates.verdict(gate) for gate in gates.before(stage)},
            judgements=gates.judgements,
            training=self.start.training,
            packaging=gates.packaging.settings,
            override_reason=gates.override_reason(stage),
            send_again=stage.name in self.force,
            build_again=build_again,
        )
