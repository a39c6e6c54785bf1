"""Any order of events, with scripted scores in place of training. XTRAIN_EXAMPLES plays more."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.bench import CPU
from tests.releases.rig import TENSORS, TEST, add, candidate
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.consent import Consent
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.decision import decide
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.accepted import (
    MissingEvidenceError,
    accepted_on,
    read_accepted,
)
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.evidence import Case, Earlier, score_and_assess
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task
from xtrain_dagster.store.store import Store

QUESTIONS, LABELS, MARGIN = 48, "abc", 2.5
RECIPE = Recipe.model_validate(
    {"meta": {"project": "p", "run_name": "r"}, "model": {"name": "m"}, "data": {"hf_id": "d"}}
)
FILE = RecipeFile(name="support", path=Path("support.yaml"), sha256="", recipe=RECIPE)


class Killed(BaseException):
    pass


def answers(shift=0, wrong=()):
    """A model is its answer to each question. Shifted by 1, it has learnt rotated labels."""
    return "".join("x" if n in wrong else LABELS[(n + shift) % 3] for n in range(QUESTIONS))


def span(first, last):
    return st.tuples(st.integers(0, first), st.integers(1, last)).map(lambda p: range(p[0], sum(p)))


MODELS = st.builds(
    answers,
    st.sampled_from([0, 0, 0, 1]),
    st.one_of(st.sets(st.integers(0, QUESTIONS - 1), max_size=3), span(40, 24)),
)


def scripted(weights, test):
    values = [100.0 * (weights.identity[int(item.id)] == item.reference) for item in test.items]
    return TaskScores(fingerprint=test.task.fingerprint, values=values, weights=[1] * len(values))


def as_test(name, references):
    items = [
        Item(
            task=name,
            id=str(n),
            prompt=str(n),
            text=str(n),
            reference=label,
            messages=({"role": "user", "content": str(n)},),
            reply={"role": "assistant", "content": label},
        )
        for n, label in references.items()
    ]
    task = own_task(name, "suite", "exact_match", items)
    return [test_set.TestSet(task=task, items=items, marking=test_set.Marking())] if items else []


class Nights(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Home(Path(tempfile.mkdtemp()))
        self.registry, self.store = Registry(self.home.releases / "support"), Store(self.home.store)
        self.model, self.bundle, self.name = answers(), 0, "intent"
        self.test = dict(enumerate(answers()[:24]))
        # All that follows is kept apart from the product, to judge it by.
        self.live, self.models, self.own, self.replaced = None, {}, {}, {}
        self.refused, self.undone, self.gated = set(), set(), set()

    def teardown(self):
        shutil.rmtree(self.home.root)

    @initialize(model=MODELS)
    def first_night(self, model):
        self.train(model)

    @rule(model=MODELS, left_over=st.booleans())
    def train(self, model, left_over=False):
        self.model = model
        self.run("left in the launchpad" if left_over else None)

    @rule(questions=span(24, 24), shift=st.sampled_from([0, 0, 1]), name=st.sampled_from("ab"))
    def change_the_test(self, questions, shift, name):
        self.test = {n: answers(shift)[n] for n in questions}
        self.name = name if shift else self.name
        self.run()

    @rule()
    def comment_the_test_out(self):
        self.test = {}

    @rule()
    def edit_the_description(self):
        self.bundle += 1
        self.run()

    @rule()
    def promote(self):
        self.run("I have read the report", typed=True)

    @rule()
    def accept_the_test(self):
        if self.test and self.live:
            with suppress(XtrainError):
                self.registry.snapshot()
                accepted = accepted_on(as_test(self.name, self.test), None)
                self.registry.accept_test(self.live, accepted.as_text().encode(), "it has changed")
                self.replaced[self.live] = {self.name: dict(self.test)}

    @rule(number=st.none() | st.integers(1, 4))
    def roll_back(self, number):
        with suppress(XtrainError):
            target = self.registry.roll_back(number, self.store).number
            assert (self.registry.folder(target) / TENSORS).read_text() == self.models[target]
            self.undone = (self.undone | {*range(target + 1, self.live + 1)}) - {target}
            self.live = target

    @rule()
    def gc(self):
        with suppress(XtrainError):
            collect_garbage(self.home, {"support": 1}, 0, dry_run=False)

    @rule(name=st.sampled_from(["state.json", "live", f"live/{TEST}", f"live/{TENSORS}"]))
    def lose_a_file(self, name):
        (self.registry.root / name).unlink(missing_ok=True)
        if name == "state.json":  # What only that file said goes with it.
            self.replaced, self.undone = {}, {n for n in self.undone if n > self.live}

    @rule(model=MODELS, renames=st.integers(0, 5))
    def kill(self, model, renames):
        self.model, left, real = model, iter(range(renames)), os.replace

        def until_killed(*paths):
            if next(left, None) is None:
                raise Killed
            real(*paths)

        with patch("os.replace", until_killed), patch("os.rename", until_killed), suppress(Killed):
            self.run()

    @invariant()
    def only_what_was_judged_is_live(self):
        assert self.registry.live_number() in (self.live, None)

    def run(self, reason=None, *, typed=False):
        try:
            with suppress(XtrainError):
                self._attempt(reason, typed)
        finally:
            if (now := self.registry.live_number()) not in (self.live, None):
                self._judge(now, overridden=bool(reason))

    def _attempt(self, reason, typed):
        history, releases, missing = self.registry.snapshot(), [], []
        invocation = Invocation(FILE, self.home, self.store, CPU, override_reason=reason)
        consent, rivals = Consent(replace(invocation, remembered=not typed), history), []
        for role, release in (("live", history.live), ("champion", history.champion)):
            if release:
                found = self.registry.reference(role, release, history.state, self.store)
                rivals.append([release.number, found.test_digest, bool(found.damage)])
                try:
                    releases.append(Earlier(role, found.weights, read_accepted(found, self.store)))
                except MissingEvidenceError as error:
                    missing.append(str(error))
        weights, today = Weights(name="new", identity=self.model), as_test(self.name, self.test)
        found = score_and_assess(Case(FILE, weights, today, (), releases, missing), scripted)
        self.saw_all = not missing
        asked = candidate(
            self.model,
            history.state.live,
            found.report.verdict,
            str(self.bundle),
            hash_value([self.model, self.name, [*self.test.items()], rivals]),
            override=consent.override,
        )
        decision = decide(asked, history)
        if decision.objection:
            consent.note(decision.objection)
            self.refused.add((self.model, self.live))
        if not history.holding(*asked.served):  # The registry is asked whatever the decision was.
            fields = {"beats_champion": found.report.beats_champion}
            fields["override_reason"] = decision.override_reason
            add(self.registry, asked, test=found.accepted.as_text(), **fields)

    def _judge(self, number, *, overridden):
        before, old = self.replaced.get(self.live, self.own.get(self.live, {})), self.live
        accepted = (self.model, old) in self.refused and overridden
        if old and not accepted:
            for items in before.values():
                was, now = (
                    100 * sum(model[n] == label for n, label in items.items()) / len(items)
                    for model in (self.models[old], self.model)
                )
                assert now >= was - MARGIN, f"{was} fell to {now}"
            assert self.test or old not in self.gated, "an ungated model replaced a gated one"
            undone = {self.models[n] for n in self.undone} - {self.models[old]}
            assert self.model not in undone, "rolled-back weights came back"
        own = {name: items for name, items in before.items() if items != self.test and self.saw_all}
        if self.test:
            own[self.name] = self.test | own.get(self.name, {})
            self.gated.add(number)
        self.live, self.models[number], self.own[number] = number, self.model, own


TestNights = Nights.TestCase
TestNights.settings = settings(
    settings.get_profile("seeded"),
    max_examples=int(os.environ.get("XTRAIN_EXAMPLES", "200")),
    stateful_step_count=12,
)
