"""The judge at a gate. Today's marks every model, on today's tests and on earlier releases'."""

from collections.abc import Sequence
from typing import NamedTuple

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.judging.marking import judge_of, judged
from xtrain_dagster.stages.evaluate.judging.measuring import run_trial
from xtrain_dagster.stages.evaluate.judging.trials import trial_on
from xtrain_dagster.stages.evaluate.own_rows import OwnRows
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.stages import GateInputs, ScoreJob


class Standard(NamedTuple):
    """What a judge is tested for."""

    suite: str
    rubric: str | None
    items: frozenset[str]


class GateJudge:
    def __init__(self, job: ScoreJob, today: Sequence[TestSet], reporter: Reporter) -> None:
        assert job.pins.judge is not None, "the scorer has looked"
        self.job, self.pin = job, job.pins.judge
        self.respondent = judge_of(self.pin.model, job.invocation, reporter)
        self._faults: dict[Standard, tuple[str, ...]] = {
            _standard(test): () for test in today if test.is_judged
        }
        """`judge_test` has answered for today's tests."""

    def mark(self, test: TestSet, answered: TaskScores, *, gates: bool = True) -> TaskScores:
        """Raises MissingEvidenceError for a release's test on which this judge fails."""
        if gates and Rules((), self.job.recipe.eval.regression).counts(test.task):
            self._require_trusted(test)
        return judged(self.respondent, test, answered)

    def _require_trusted(self, test: TestSet) -> None:
        if (standard := _standard(test)) not in self._faults:
            inputs = self.job.inputs
            assert isinstance(inputs, GateInputs), "only a gate asks a release's tests"
            rows = OwnRows(inputs.source_rows.path, inputs.dataset_shards.path)
            people = self.pin.people(self.job.invocation)
            trial = trial_on(standard.suite, standard.rubric, test.items, people, rows)
            self._faults[standard] = run_trial(self.respondent, trial).faults
        if faults := self._faults[standard]:
            raise MissingEvidenceError(
                f"the judge {self.pin.model.name} fails its test on it. It {'. It '.join(faults)}"
            )


def _standard(test: TestSet) -> Standard:
    """Two models' system prompts do not make two tests of the same items."""
    items = frozenset(hash_value([item.prompt, item.reply]) for item in test.items)
    return Standard(test.task.of or test.task.name, test.marking.rubric, items)
