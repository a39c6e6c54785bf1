"""A run's gates: the releases that they compare with, their verdicts, and the decision on them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.graph import settings_hash
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.replay import Replay
from xtrain_dagster.core.stage import Execute, Pins, Stage
from xtrain_dagster.pipeline.consent import Consent
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.releases.decision import Candidate, Decision, Evidence, decide
from xtrain_dagster.releases.history import Packaging, already_judged
from xtrain_dagster.releases.manner import Manner, calibrated_on, manner_of
from xtrain_dagster.releases.release import Judgement, Reference
from xtrain_dagster.releases.verdict import Verdict, read_verdict
from xtrain_dagster.stages.evaluate.pins import ScorePins
from xtrain_dagster.stages.evaluate.stages import ANSWERING_RULES, ScoreInputs, read_answering
from xtrain_dagster.store.entry import Ingredients


class Gates:
    def __init__(self, run: Builder, invocation: Invocation) -> None:
        self.run, self.invocation = run, invocation
        self.registry = invocation.registry
        self.releases = self.registry.snapshot()
        """As they were when the run began."""
        self.consent = Consent(invocation, self.releases)
        self.judgements: dict[str, Judgement] = {}
        self.references: dict[str, tuple[Reference, ...]] = {}
        if isinstance(invocation, Replay):
            self.references.update(invocation.references)

    @cached_property
    def packaging(self) -> Packaging:
        recipe, stages = self.invocation.recipe, [stage for stage in STAGES if stage.serves]
        gates_off = [stage.name for stage in stages if stage.judges and stage.skip(recipe)]
        return Packaging(settings_hash(stages, recipe), frozenset(gates_off))

    def before(self, stage: Stage[Pins]) -> list[Stage[Pins]]:
        return [gate for gate in self.run.lineage(STAGES.needs(stage)) if gate.judges]

    def verdict(self, gate: Stage[Pins]) -> Verdict:
        judged = self.run.existing(STAGES[gate.judges or gate.name])
        return read_verdict(self.run.existing(gate), judged.identity)

    def served(self, stages: Iterable[Stage[Pins]]) -> tuple[str, str] | None:
        """The identities of the weights and of the bundle, if these stages make both."""
        parts = {each.serves: each for each in stages if each.serves}
        if "bundle" not in parts:
            return None
        bundle = self.run.existing(parts["bundle"])
        return self.run.existing(parts["weights"]).identity, bundle.identity

    def candidate(self, after: Iterable[str]) -> Candidate:
        """The evidence that these stages, and all before them, have produced."""
        stages = self.run.lineage(after)
        checks = [self.run.existing(stage) for stage in stages if stage.checks]
        served = self.served(stages)
        gates = tuple(self._evidence(stage) for stage in stages if stage.judges)
        trained = (self.run.existing(stage).identity for stage in stages if stage.trains)
        candidate = Candidate(
            recipe=self.invocation.file.name,
            checkpoint=next(trained) if gates else None,
            gates=gates,
            data_objection=next(filter(None, map(self.consent.data_objection, checks)), None),
            served=served,
            override=self.consent.override,
        )
        if served is None:
            return candidate
        answering = read_answering(self.run.existing(STAGES[ANSWERING_RULES.name]))
        bundle = next(self.run.existing(stage) for stage in stages if stage.serves == "bundle")
        manner = Manner(answering, calibrated_on(bundle.path))
        return replace(candidate, manner=manner, earlier_manners=self._earlier_manners)

    @cached_property
    def _earlier_manners(self) -> dict[int, Manner | None]:
        state = self.releases.state
        numbers = [state.live, *state.rolled_back] if state.live else []
        return {number: manner_of(self.registry.folder(number)) for number in numbers}

    def with_calibration(self, bundle: Stage[Pins], asked: Ingredients) -> Ingredients:
        """The served weights keep their identity when their last gate fits another one."""
        on = calibrated_on(self.run.existing(self.before(bundle)[-1]).path)
        return asked.also_pinning({"the calibration's items": on.items}) if on else asked

    def decision(self, after: Iterable[str]) -> Decision:
        if isinstance(self.invocation, Replay):  # It compares weights, and releases none.
            return Decision(None)
        return decide(self.candidate(after), self.releases)

    def override_reason(self, stage: Stage[Pins]) -> str | None:
        return self.decision(STAGES.needs(stage, awaited=False)).override_reason

    def require_passes(self, stage: Stage[Pins], execute: Execute) -> None:
        """Dagster's blocking checks hold within one run only, so each stage asks for itself."""
        needed = STAGES.needs(stage)
        for check in (each for each in STAGES.lineage(needed) if each.checks):
            self.run.obtain(check, execute)
        # A gate that has refused is the better answer than a stage after it that is not built.
        for after in [*([gate.name] for gate in self.before(stage)), needed]:
            if objection := self.decision(after).objection:
                self.consent.note(objection)
                raise GateRefusedError(objection.text)

    def with_references(self, stage: Stage[Pins], asked: Ingredients) -> Ingredients:
        """With today's releases in the key, unless a release's answer to this question stands."""
        name, store = stage.name, self.invocation.store
        packaging = self.packaging if stage.judges else None
        release = already_judged(self.releases, name, asked.key, packaging)
        is_forced = name in self.run.force
        if release and not is_forced and (entry := store.get(name, release.entries[name])):
            self.judgements[name] = release.judgements[name]
            return entry.manifest.ingredients
        if name not in self.references:
            roles = {"live": self.releases.live, "champion": self.releases.champion}
            self.references[name] = tuple(
                self.registry.reference(role, each, self.releases.state, store)
                for role in stage.consults
                if (each := roles[role])
            )
        references = self.references[name]
        numbers = {each.role: each.release.number for each in references}
        self.judgements[name] = Judgement(question=asked.key, references=numbers)
        return asked.also_pinning(
            {f"the {each.role} release": stage.takes_from(each) for each in references}
        )

    def accept_new_test(self, gate: Stage[Pins], execute: Execute) -> None:
        """If an operator asks for it. It happens once in a run, at its first gate."""
        live, reason = self.releases.live, self.consent.new_test_reason
        if not live or not reason or self.before(gate):
            return
        from xtrain_dagster.stages.evaluate.today import accepted_today  # It loads pyarrow.

        inputs, folder = self.run.inputs(gate, execute), self.registry.folder(live.number)
        pins = self.run.pins[gate.name]
        assert isinstance(pins, ScorePins)
        test = accepted_today(self.invocation.recipe, pins, ScoreInputs(inputs), folder)
        self.registry.accept_test(live.number, test.as_text().encode(), reason)
        new_tests = self.registry.snapshot().state.new_tests
        state = self.releases.state.model_copy(update={"new_tests": new_tests})
        self.releases = self.releases.model_copy(update={"state": state})

    def _evidence(self, gate: Stage[Pins]) -> Evidence:
        verdict = self.verdict(gate)
        return Evidence(
            gate=gate.name,
            comparison=self.run.entries[gate.name].manifest.key,
            weights=verdict.weights,
            verdict=verdict.verdict,
            live=self.judgements[gate.name].references.get("live"),
            explanation=verdict.explanation,
            report_only=verdict.report_only,
        )
