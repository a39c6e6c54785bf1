"""The held-out answers that a candidate's confidence is calibrated on."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.inference.calibration import Calibration
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.releases.manner import CalibratedOn
from xtrain_dagster.stages.data.eval_sets.items import teachers_of
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet
from xtrain_dagster.stages.evaluate.ancestors import Inherited
from xtrain_dagster.stages.evaluate.confidence import figures, fit
from xtrain_dagster.stages.evaluate.figures import Confidence
from xtrain_dagster.stages.evaluate.held import is_held
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.suites import own_task

MOST_VALIDATION_ROWS = 2000
FEW_ITEMS = 100


class Calibrated(NamedTuple):
    calibration: Calibration
    confidence: Confidence | None
    on: CalibratedOn
    doubts: list[str]
    has_feedback: bool
    """Some held-out items were left out, as they came as feedback."""

    def notices(self) -> Iterator[str]:
        yield from self.doubts
        if self.confidence is None and self.has_feedback:
            yield (
                "The confidence is not calibrated, because all that is held out came as feedback, "
                "which is no fair sample of requests: it is the model's own probability, and drift "
                "is not measured. Add a suite of ordinary requests, or files of them to the data."
            )
        elif self.confidence is None:
            yield (
                "The confidence is not calibrated, because no held-out row was answered with a "
                "label: it is the model's own probability. Set data.test_split, or add a suite."
            )
        elif self.confidence.items < FEW_ITEMS:
            which = " that did not come as feedback" if self.has_feedback else ""
            yield (
                f"The confidence is calibrated on only {self.confidence.items} items{which}, so it "
                "and its figures are rough. Hold out more."
            )


def calibrate(scorer: Scorer, weights: Weights, inherited: Inherited) -> Calibrated:
    answers: dict[str, tuple[float, float, int]] = {}
    marked, counted = [], []
    has_feedback = any(item.from_feedback for test in scorer.tests for item in test.items)
    for test in _tests(scorer):
        scores = scorer.score(weights, test)
        if not scores.is_finite:  # The gate refuses for that.
            continue
        for item, chance, points in zip(
            test.items, scores.probabilities, scores.values, strict=True
        ):
            is_fair = not item.from_feedback and item.origin not in inherited.prompts
            if is_fair and item.asking not in answers:
                answers[item.asking] = (chance, points / 100, item.origin)
                counted.append(item)
                marked.append([item.content, test.task.metric, test.marking.metric_sha256])
    on = CalibratedOn(items=hash_value(sorted(marked)))
    if not answers:
        return Calibrated(Calibration(), None, on, inherited.notices, has_feedback)
    probabilities, right, prompts = zip(*answers.values(), strict=True)
    found = figures(probabilities, right, prompts)
    found = found.model_copy(update={"agreement_with": teachers_of(counted)})
    return Calibrated(fit(probabilities, right), found, on, inherited.notices, has_feedback)


def _tests(scorer: Scorer) -> list[TestSet]:
    """The suites that labels answer; without any, the rows that a loss is taken on."""
    labels, recipe = scorer.answering.labels, scorer.job.recipe
    fair = [test for test in scorer.tests if not all(item.from_feedback for item in test.items)]
    if held := [test for test in fair if is_held(test, labels)]:
        return held
    are_kept_out = recipe.gates_on_validation or recipe.data.decontaminate
    tests = []
    for test in fair:
        if test.task.source == "harness" or (test.task.source == "validation" and not are_kept_out):
            continue
        asked = (item for item in test.items if item.reply and not item.from_feedback)
        items = [*islice(asked, MOST_VALIDATION_ROWS)]
        task = own_task(test.task.name, "suite", "exact_match", items)
        tests.append(TestSet(task=task, items=tuple(items), marking=Marking()))
    return [test for test in tests if is_held(test, labels)]
