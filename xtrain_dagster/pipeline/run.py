"""One run of one recipe: its frozen inputs, and each stage looked up by key or built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.data.sources.pinned import SourcePins
from xtrain_dagster.errors import GateRefusedError, UsageError
from xtrain_dagster.evaluate.pins import ScorePins
from xtrain_dagster.evaluate.verdict import Verdict, read_verdict
from xtrain_dagster.files import write_atomically
from xtrain_dagster.models.weights import served_entry
from xtrain_dagster.origin import current_origin
from xtrain_dagster.pipeline.consent import Consent
from xtrain_dagster.pipeline.copies import write_copy
from xtrain_dagster.pipeline.forcing import ForcedStore
from xtrain_dagster.pipeline.graph import check_of, lineage, settings_hash, stage_named
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Job, Pins, Silence, Stage
from xtrain_dagster.pipeline.warm_start import Question, Start, choose_start, note_refusal
from xtrain_dagster.publish.courier import Courier
from xtrain_dagster.receipt.replay import Replay
from xtrain_dagster.releases.decision import Candidate, Decision, Evidence, decide
from xtrain_dagster.releases.references import Packaging, already_judged
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Judgement, Parent, Reference
from xtrain_dagster.store.entry import Entry, Ingredients, Output

Execute = Callable[[Stage[Pins], Job[Pins]], Output]

PACKAGING = ("quantized_weights", "merged_weights", "serving_bundle")
DATA = ("source_rows", "dataset_shards", "token_shards")


@dataclass(frozen=True)
class Result:
    status: Literal["built", "reused", "skipped"]
    output: Output
    path: Path | None = None


class Run:
    def __init__(self, launch: Launch, targets: Iterable[str], force: Iterable[str] = ()) -> None:
        """Check and freeze all that `targets` need, before anything is built."""
        self.launch = launch
        self.force = set(force)
        self.registry = Registry(launch.home.releases / launch.file.name)
        self.releases = self.registry.snapshot()
        replay = self.replay = launch if isinstance(launch, Replay) else None
        self.pins: dict[str, Pins] = {
            stage.name: replay.sources
            if replay and stage.name == "source_rows"
            else stage.pin(launch)
            for stage in lineage(targets)
            if not stage.skip(launch.recipe)
        }
        self.entries = {"source_rows": replay.rows} if replay and replay.rows else {}
        self.obtained: set[str] = set()
        self.notices: dict[str, list[str]] = {}
        self.consent = Consent(launch, self.releases)
        self.judgements: dict[str, Judgement] = {}
        self.references: dict[str, tuple[Reference, ...]] = {}
        self.start: Start | None = None
        """Known once the checkpoint's inputs are."""
        self.warm_start_refused = False

    @cached_property
    def packaging(self) -> Packaging:
        recipe = self.launch.recipe
        quantizes = not stage_named("quantized_weights").skip(recipe)
        return Packaging(settings_hash(map(stage_named, PACKAGING), recipe), quantizes)

    def materialize(self, name: str, execute: Execute, courier: Courier | None = None) -> Result:
        stage = stage_named(name)
        if reason := stage.skip(self.launch.recipe):
            self._require_passes(stage, execute)
            return Result("skipped", Output(identity="skipped", notices=(reason,)))
        if not stage.stored:
            inputs, courier = self.inputs(stage, execute), courier or Courier(Silence())
            result: Result = resolve_name(stage.build)(self, inputs, courier)
            return result
        if stage.judges and (reason := self.consent.new_test_reason):
            self._accept_test(stage, reason, execute)
        entry, built = self._obtain(stage, execute)
        write_copy(entry, self.launch.recipe)
        output, notices = entry.manifest.output, self.notices.pop(name, [])
        if name == "checkpoint" and self.start and self.start.why_full:
            notices.append(f"This is a full retrain, because {self.start.why_full}.")
        if (check := check_of(name)) and check.name in self.pins:
            notices += self._obtain(check, execute)[0].manifest.output.notices
        if stage.judges and (objection := self.decision([name]).objection):
            self.consent.note(objection)
            if self.parent:
                note_refusal(self.launch, self.entries["checkpoint"].path.name)
                self.warm_start_refused = True
        output = output.model_copy(update={"notices": (*notices, *output.notices)})
        return Result("built" if built else "reused", output, entry.path)

    @property
    def parent(self) -> Parent | None:
        if self.replay:
            return self.replay.parent if self.start else None
        training = self.start.training if self.start else None
        release = self.releases.numbered(training.parent) if training else None
        if not training or not release or training.warm_start is None:
            return None
        return self.registry.parent(release, training.warm_start)

    def inputs(self, stage: Stage[Pins], execute: Execute) -> dict[str, Entry]:
        """What a stage reads. Only an internal stage is built on the way."""
        needed = [*stage.inputs, *stage.waits_for]
        self._require_passes(stage, execute)
        return {
            source.name: self._obtain(source, execute)[0]
            if source.internal
            else self._existing(source)
            for source in map(stage_named, needed)
            if source.name in self.pins
        }

    def sources(self, stage: Stage[Pins]) -> list[Stage[Pins]]:
        return [stage_named(name) for name in stage.inputs if name in self.pins]

    def find(self, stage: Stage[Pins]) -> Entry | None:
        """The entry under this run's key for the stage, never just the latest."""
        if stage.name not in self.entries:
            ingredients = self.ingredients(stage)
            entry = ingredients and self.launch.store.get(stage.name, ingredients.key)
            if not entry:
                return None
            self.entries[stage.name] = entry
        return self.entries[stage.name]

    def ingredients(self, stage: Stage[Pins]) -> Ingredients | None:
        """What decides the stage's key, or None while one of its inputs is missing."""
        inputs = {}
        for source in self.sources(stage):
            if (entry := self.find(source)) is None:
                return None
            inputs[source.name] = entry.identity
        ingredients = Ingredients(
            version=stage.version,
            settings=stage.settings(self.launch.recipe),
            pinned=self.pins[stage.name].content(),
            inputs=inputs,
        )
        if stage.name == "checkpoint":
            self.start = self.start or self._choose_start(ingredients)
            return self.start.ingredients
        if stage.name == "receipt" and (reason := self.override_reason(stage)):
            return ingredients.also_pinning({"the reason for the override": reason})
        return self._consulting(stage, ingredients) if stage.consults else ingredients

    def verdict(self, gate: Stage[Pins]) -> Verdict:
        judged = self._existing(stage_named(gate.judges or gate.name))
        return read_verdict(self._existing(gate), judged.identity)

    def candidate(self, after: Iterable[str]) -> Candidate:
        """The evidence that these stages, and all before them, have produced."""
        stages = [stage for stage in lineage(after) if stage.name in self.pins]
        names, served = {stage.name for stage in stages}, None
        checks = [self._existing(stage) for stage in stages if stage.checks]
        if "serving_bundle" in names:
            bundle = self._existing(stage_named("serving_bundle"))
            served = served_entry(self.entries).identity, bundle.identity
        gates = tuple(self._evidence(stage) for stage in stages if stage.judges)
        return Candidate(
            recipe=self.launch.file.name,
            checkpoint=self.entries["checkpoint"].identity if gates else None,
            gates=gates,
            data_objection=next(filter(None, map(self.consent.data_objection, checks)), None),
            served=served,
            override=self.consent.override,
        )

    def decision(self, after: Iterable[str]) -> Decision:
        """A rerun of a receipt compares weights and releases none, so nothing stops it."""
        return Decision(None) if self.replay else decide(self.candidate(after), self.releases)

    def gates_before(self, stage: Stage[Pins]) -> list[Stage[Pins]]:
        return [gate for gate in lineage(stage.inputs) if gate.judges and gate.name in self.pins]

    def override_reason(self, stage: Stage[Pins]) -> str | None:
        return self.decision(stage.inputs).override_reason

    def last_key_file(self, stage: Stage[Pins]) -> Path:
        return self.launch.home.last_key(self.launch.file.name, stage.name)

    def _require_passes(self, stage: Stage[Pins], execute: Execute) -> None:
        """Dagster's blocking checks hold within one run only, so each stage asks for itself."""
        before = [*stage.inputs, *stage.waits_for]
        for check in (each for each in lineage(before) if each.checks):
            self._obtain(check, execute)
        # A gate that has refused is the better answer than a stage after it that is not built.
        for after in [*([gate.name] for gate in self.gates_before(stage)), before]:
            if objection := self.decision(after).objection:
                self.consent.note(objection)
                raise GateRefusedError(objection.text)

    def _evidence(self, gate: Stage[Pins]) -> Evidence:
        verdict = self.verdict(gate)
        return Evidence(
            gate=gate.name,
            comparison=self.entries[gate.name].manifest.key,
            weights=verdict.weights,
            verdict=verdict.verdict,
            live=self.judgements[gate.name].references.get("live"),
            explanation=verdict.explanation,
            report_only=verdict.report_only,
        )

    def _consulting(self, stage: Stage[Pins], asked: Ingredients) -> Ingredients:
        """With today's releases in the key, unless a release's answer to this question stands."""
        name, store = stage.name, self.launch.store
        packaging = self.packaging if stage.judges else None
        release = already_judged(self.releases, name, asked.key, packaging)
        if release and name not in self.force and (entry := store.get(name, release.entries[name])):
            self.judgements[name] = release.judgements[name]
            return entry.manifest.ingredients
        if name not in self.references:
            roles = {"live": self.releases.live, "champion": self.releases.champion}
            self.references[name] = tuple(
                self.registry.reference(role, each, self.releases.state, store)
                for role in stage.consults
                if (each := roles[role])
            )
            if self.replay and name == "dataset_shards":
                self.references[name] = self.replay.kept_out
        references = self.references[name]
        numbers = {each.role: each.release.number for each in references}
        self.judgements[name] = Judgement(question=asked.key, references=numbers)
        pinned: dict[str, JsonValue] = {
            f"the {each.role} release": stage.takes_from(each) for each in references
        }
        return asked.also_pinning(pinned)

    def _accept_test(self, gate: Stage[Pins], reason: str, execute: Execute) -> None:
        """Once a run, at its first gate."""
        from xtrain_dagster.evaluate.today import accepted_today  # It loads pyarrow.

        live, pins = self.releases.live, self.pins[gate.name]
        assert isinstance(pins, ScorePins)
        if live and not self.gates_before(gate):
            inputs, folder = self.inputs(gate, execute), self.registry.folder(live.number)
            test = accepted_today(self.launch.recipe, pins, inputs, folder)
            self.registry.accept_test(live.number, test.as_text().encode(), reason)
            state = self.releases.state
            new_tests = self.registry.snapshot().state.new_tests
            state = state.model_copy(update={"new_tests": new_tests})
            self.releases = self.releases.model_copy(update={"state": state})

    def _choose_start(self, full: Ingredients) -> Start:
        sources, data = self.pins["source_rows"], {name: self.entries[name] for name in DATA}
        assert isinstance(sources, SourcePins)
        return choose_start(
            Question(self.launch, self.registry, self.releases, sources, data, full)
        )

    def _is_damaged(self, stage: Stage[Pins]) -> bool:
        ingredients = self.ingredients(stage)
        return bool(ingredients and self.launch.store.is_damaged(stage.name, ingredients.key))

    def _existing(self, stage: Stage[Pins]) -> Entry:
        if entry := self.find(stage):
            return entry
        earlier = (each for each in lineage([stage.name]) if each.name in self.pins)
        missing = next(
            (each for each in earlier if not each.internal and not self.find(each)), stage
        )
        remedy = (
            f"Materialize it first, or run: xtrain run {self.launch.file.name} --to {stage.name}"
        )
        if self._is_damaged(missing):
            error = GateRefusedError if missing.judges else UsageError
            raise error(f"The stored {missing.name} is damaged. {remedy}")
        raise UsageError(
            f"{missing.name} has not been built for this recipe and its data as they are now. "
            + remedy
        )

    def _obtain(self, stage: Stage[Pins], execute: Execute) -> tuple[Entry, bool]:
        if self.replay and self.replay.rows and stage.name == "source_rows":
            return self.replay.rows, False
        if stage.internal and stage.name in self.obtained:
            return self.entries[stage.name], False
        inputs = self.inputs(stage, execute)
        ingredients = self.ingredients(stage)
        assert ingredients is not None, "every input has just been found"
        references = self.references.get(stage.name, ())
        built, force = False, stage.name in self.force

        def build(out: Path) -> Output:
            nonlocal built
            built = True
            pins, reason = self.pins[stage.name], self.override_reason(stage)
            if self._is_damaged(stage):
                self.notices[stage.name] = ["The stored result was damaged, and was built again."]
            write_atomically(self.last_key_file(stage).with_suffix(".begun"), ingredients.key)
            key, parent = ingredients.key, self.parent
            launch = self.launch
            if force:
                launch = replace(
                    launch, store=ForcedStore(launch.store.root, out.stat().st_mtime_ns)
                )
            job = Job(launch, pins, inputs, key, out, references, reason, parent)
            origin = current_origin(self.launch.device)
            return execute(stage, job).model_copy(update={"origin": origin})

        entry = self.launch.store.obtain(stage.name, ingredients, build, force=force)
        self.force.discard(stage.name)
        self.entries[stage.name] = entry
        self.obtained.add(stage.name)
        if stage.checks:
            self.consent.answer_findings(entry)
        write_atomically(self.last_key_file(stage), ingredients.key)
        return entry, built
