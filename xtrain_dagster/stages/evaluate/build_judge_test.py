"""Builds `judge_test`."""

from collections.abc import Iterator

from xtrain_dagster.base import markdown
from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.stages.evaluate.judging.marking import judge_of, requests_for
from xtrain_dagster.stages.evaluate.judging.measuring import run_trial
from xtrain_dagster.stages.evaluate.judging.planted import ANOTHERS, TAUGHT
from xtrain_dagster.stages.evaluate.judging.results import (
    JUDGE_RESULTS,
    JudgeMetrics,
    JudgeResults,
    SuiteResult,
)
from xtrain_dagster.stages.evaluate.judging.trials import trial_on
from xtrain_dagster.stages.evaluate.own_rows import OwnRows
from xtrain_dagster.stages.evaluate.pins import ScorePins
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.stages import JudgeTestInputs
from xtrain_dagster.stages.evaluate.today import todays_tests
from xtrain_dagster.store.entry import PAGE, Output


def build(job: Job[ScorePins, JudgeTestInputs], reporter: Reporter) -> Output:
    """A judge that fails leaves no result, so nothing that needs one can run."""
    pin, rows = job.pins.judge, OwnRows(job.inputs.source_rows.path, job.inputs.dataset_shards.path)
    assert pin is not None, "a recipe without a judge skips the stage"
    tests = [test for test in todays_tests(job.recipe, job.pins, job.inputs) if test.is_judged]
    people = pin.people(job.invocation)
    trials = [trial_on(t.task.name, t.marking.rubric, t.items, people, rows) for t in tests]
    with judge_of(pin.model, job.invocation, reporter) as judge:
        requests = (r for t in trials for r in requests_for(pin.model, t.attempts, t.rubric))
        judge.require_budget(judge.estimate(requests))
        suites = tuple(run_trial(judge, trial) for trial in trials)
    rules = Rules((), job.recipe.eval.regression)
    counted = {test.task.name for test in tests if rules.counts(test.task)}
    if failed := [each for each in suites if each.faults and each.suite in counted]:
        lines = [f"The judge {pin.model.name} cannot pass a model, so the run stops here."]
        for suite in failed:
            lines += [str(suite), *(f"  {example}" for example in _examples(suite))]
            lines += _other_causes(suite, len(tests))
        lines.append(
            "Choose a stronger eval.judge, or mend the suite's rubric or references. To see its "
            "marks without gating by them, make the suite report_only in eval.regression.per_task."
        )
        raise GateRefusedError("\n".join(lines))
    results = JudgeResults(judge=pin.model.name, suites=suites)
    results.write(job.out / JUDGE_RESULTS)
    (job.out / PAGE).write_text("\n\n".join(_page(results)), encoding="utf-8")
    notices = (f"{each} Its marks are only reported." for each in suites if each.faults)
    # Later stages pin the judge themselves, and a new one must not make the checkpoint look stale.
    metrics = JudgeMetrics.from_results(results).as_json()
    return Output(identity="tested", metrics=metrics, notices=tuple(notices))


def _examples(suite: SuiteResult) -> Iterator[str]:
    failed = [kind for kind in suite.kinds if kind.errors > kind.allowed]
    for kind in failed or suite.kinds:
        verb = "Rejected" if kind.is_right else "Accepted"
        for each in kind.examples[:1]:
            yield f"{verb} {each.answer[:80]!r} for {each.prompt[:80]!r}: {each.reason!r}"


def _other_causes(suite: SuiteResult, suites: int) -> Iterator[str]:
    """What makes a judge that is right fail in just this way, and in no other."""
    failed = [kind.kind for kind in suite.kinds if kind.errors > kind.allowed]
    if failed and all(kind.startswith((TAUGHT, ANOTHERS)) for kind in failed):
        if any(kind.kind.startswith(TAUGHT) for kind in suite.kinds):
            yield (
                "The suite has no reference, so the training rows stood in. The judge may be right "
                "about them: check those rows. If the rubric is not meant for them, give some of "
                "the suite's prompts a reference, or set eval.judge.verdicts."
            )
        elif all(kind.startswith(ANOTHERS) for kind in failed):
            yield (
                "If one answer really fits many of the prompts, as a refusal does, give those "
                "prompts the same reference."
            )
    if suites > 1 and not failed and suite.people and not suite.people.beats_chance:
        yield "If people's verdicts are meant for another suite, name it in their column suite."


def _page(results: JudgeResults) -> Iterator[str]:
    yield f"The judge is {markdown.escape(results.judge)}."
    for suite in results.suites:
        yield markdown.escape(suite, limit=2000)
        counts = [(each.kind, each.asked, each.errors, each.allowed) for each in suite.kinds]
        yield markdown.table(("Planted", "Asked", "Marked wrongly", "Allowed"), counts)
        wrong = [(k.kind, e.prompt, e.answer, e.reason) for k in suite.kinds for e in k.examples]
        if wrong:
            yield markdown.table(("Marked wrongly", "Prompt", "Answer", "Its reason"), wrong)
