"""One run of one recipe: its frozen inputs, and each stage looked up by key or built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.data.sources.pinned import SourcePins
from xtrain_dagster.errors import GateRefusedError, UsageError
from xtrain_dagster.evaluate.verdict import Verdict, read_verdict
from xtrain_dagster.files import write_atomically
from xtrain_dagster.origin import current_origin
from xtrain_dagster.pipeline.copies import write_copy
from xtrain_dagster.pipeline.graph import lineage, settings_hash, stage_named
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Job, Pins, Silence, Stage
from xtrain_dagster.pipeline.warm_start import Question, Start, choose_start, note_refusal
from xtrain_dagster.publish.courier import Courier
from xtrain_dagster.publish.references import Packaging, already_judged, references_for
from xtrain_dagster.receipt.replay import Replay
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Judgement, Parent, Release
from xtrain_dagster.serve.released import read_bundle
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
        self.notices: dict[str, list[str]] = {}
        self.judgements: dict[str, Judgement] = {}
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
            self.require_passes(stage)
            return Result("skipped", Output(identity="skipped", notices=(reason,)))
        if not stage.stored:
            inputs, courier = self.inputs(stage, execute), courier or Courier(Silence())
            result: Result = resolve_name(stage.build)(self, inputs, courier)
            return result
        entry, built = self._obtain(stage, execute)
        write_copy(entry, self.launch.recipe)
        output, notices = entry.manifest.output, self.notices.pop(name, [])
        if name == "checkpoint" and self.start and self.start.why_full:
            notices.append(f"This is a full retrain, because {self.start.why_full}.")
        if stage.judges and self.parent and self.is_refused(stage):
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
        self.require_passes(stage)
        return {
            source.name: self._obtain(source, execute)[0]
            if source.internal
            else self._existing(source)
            for source in self.sources(stage)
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
        if not stage.judges:
            return ingredients
        compared = references_for(self.releases, stage.name, ingredients.key, self.packaging)
        numbers = {role: release.number for role, release in compared.items()}
        self.judgements[stage.name] = Judgement(question=ingredients.key, references=numbers)
        pinned = {f"the {role} release": self._as_scored(each) for role, each in compared.items()}
        return ingredients.also_pinning(pinned)

    def verdict(self, gate: Stage[Pins]) -> Verdict:
        judged = self._existing(stage_named(gate.judges or gate.name))
        return read_verdict(self._existing(gate), judged.identity)

    def require_passes(self, stage: Stage[Pins]) -> None:
        """Dagster's blocking check holds within one run only, so each stage asks for itself."""
        for gate in self.gates_before(stage):
            if self.is_refused(gate):
                raise GateRefusedError(refusal(gate.name, self.verdict(gate)))

    def is_refused(self, gate: Stage[Pins]) -> bool:
        return self.verdict(gate).verdict == "fail" and not self.excuse(gate)

    def gates_before(self, stage: Stage[Pins]) -> list[Stage[Pins]]:
        return [gate for gate in lineage(stage.inputs) if gate.judges and gate.name in self.pins]

    def excuse(self, gate: Stage[Pins]) -> str | None:
        """Why this gate's refusal does not count: an operator overrides it, or once did."""
        question = self.judgements[gate.name].question
        release = already_judged(self.releases, gate.name, question, self.packaging)
        return self.launch.override_reason or (release.override_reason if release else None)

    def override_reason(self, stage: Stage[Pins]) -> str | None:
        refused = [
            gate for gate in self.gates_before(stage) if self.verdict(gate).verdict == "fail"
        ]
        return self.excuse(refused[0]) if refused else None

    def last_key_file(self, stage: Stage[Pins]) -> Path:
        return self.launch.home.last_key(self.launch.file.name, stage.name)

    def _as_scored(self, release: Release) -> JsonValue:
        """The recipe's own template variables are in a gate's key already."""
        variables = read_bundle(self.registry.folder(release.number)).chat_template_kwargs
        is_usual = variables == self.launch.recipe.model.chat_template_kwargs
        return release.weights if is_usual else [release.weights, variables]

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
        missing = next(
            each
            for each in lineage([stage.name])
            if each.name in self.pins and not each.internal and not self.find(each)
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
        inputs = self.inputs(stage, execute)
        ingredients = self.ingredients(stage)
        assert ingredients is not None, "every input has just been found"
        judgement = self.judgements.get(stage.name)
        references = tuple(
            self.registry.reference(role, release)
            for role, number in (judgement.references if judgement else {}).items()
            if (release := self.releases.numbered(number))
        )
        built = False

        def build(out: Path) -> Output:
            nonlocal built
            built = True
            pins, reason = self.pins[stage.name], self.override_reason(stage)
            if self._is_damaged(stage):
                self.notices[stage.name] = ["The stored result was damaged, and was built again."]
            write_atomically(self.last_key_file(stage).with_suffix(".begun"), ingredients.key)
            key, parent = ingredients.key, self.parent
            job = Job(self.launch, pins, inputs, key, out, references, reason, parent)
            origin = current_origin(self.launch.device)
            return execute(stage, job).model_copy(update={"origin": origin})

        force = stage.name in self.force
        entry = self.launch.store.obtain(stage.name, ingredients, build, force=force)
        self.force.discard(stage.name)
        self.entries[stage.name] = entry
        write_atomically(self.last_key_file(stage), ingredients.key)
        return entry, built


def refusal(gate: str, verdict: Verdict) -> str:
    reasons = "".join(f"\n  {reason}" for reason in verdict.reasons)
    return f"The gate at {gate} refused these weights, so nothing was published.{reasons}"
