"""What would keep the gate from scoring, found before training."""

from collections.abc import Iterator

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.evaluate.scorer import Scorer

REMEDY = "Mend the test, or set model.chat_template"


def require_askable(scorer: Scorer) -> None:
    """Today's tests, of every model that will be asked them."""
    scorer.require_labels()
    releases = [scorer.asker(each.weights) for each in scorer.job.references if not each.damage]
    for test in scorer.tests:
        for asker in [*scorer.sieve.askers, *releases]:
            if obstacle := asker.obstacle(test):
                raise UsageError(f"{test.task.name}: {obstacle}. {REMEDY}.")


def unaskable_accepted(scorer: Scorer, accepted: Accepted) -> Iterator[Finding]:
    """A finding and no error, since the test can be replaced only at the gate."""
    candidate = scorer.asker(scorer.job.pins.base)
    for test in accepted.asked_with(scorer.answering.system_prompt):
        if any(each.covers(test) for each in scorer.tests):
            continue
        if obstacle := candidate.obstacle(test):
            yield finding(
                ["unaskable", test.task.fingerprint],
                f"The live release was accepted on {test.task.name}, and {obstacle}. The gate "
                "would stop at that. Set model.chat_template, or accept this and replace the "
                "test with --accept-test.",
            )
