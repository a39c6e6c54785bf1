"""Builds `baseline_report` and `eval_report`, and puts quantized weights through the same gate."""

from dataclasses import replace

from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.answering import ANSWERING
from xtrain_dagster.inference.calibration import CALIBRATION
from xtrain_dagster.inference.probes import PROBES
from xtrain_dagster.models.weights import Weights, entry_weights
from xtrain_dagster.releases.findings import FINDINGS, Findings
from xtrain_dagster.releases.manner import CALIBRATED_ON
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.items import TASKS, Tasks
from xtrain_dagster.stages.data.eval_sets.outdated import (
    Revisions,
    following,
    has_written_items,
    without_outdated,
)
from xtrain_dagster.stages.data.eval_sets.redacted import read_redacted
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.redacting.counts import replaced_notices
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.trained_rows import prompts_in, read_trained_rows
from xtrain_dagster.stages.evaluate.ancestors import inherited_prompts
from xtrain_dagster.stages.evaluate.as_served import AsServed
from xtrain_dagster.stages.evaluate.calibrating import calibrate
from xtrain_dagster.stages.evaluate.evidence import Case, Earlier, score_and_assess, to_be_scored
from xtrain_dagster.stages.evaluate.figures import BaselineMetrics, Export, TaskScore
from xtrain_dagster.stages.evaluate.gate import Rival
from xtrain_dagster.stages.evaluate.held import label_caveats
from xtrain_dagster.stages.evaluate.judged_answers import judging_of
from xtrain_dagster.stages.evaluate.judging.results import read_judge_results
from xtrain_dagster.stages.evaluate.narrowing import lost_answers
from xtrain_dagster.stages.evaluate.pages import baseline_page, write_pages
from xtrain_dagster.stages.evaluate.report import TITLES, PastRelease, Report
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.stages.evaluate.shadow.shadowing import Shadowing
from xtrain_dagster.stages.evaluate.side_by_side import TeacherComparison
from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT, GateJob, ScoreJob
from xtrain_dagster.stages.evaluate.today import trained_by_both
from xtrain_dagster.stages.evaluate.wording import (
    advice,
    against_live,
    agreement_caveats,
    caveats,
    weak_baselines,
    without_teacher,
)
from xtrain_dagster.store.entry import PAGE, Entry, Output

RELEASES_SHOWN = 60


def build_baseline(job: ScoreJob, reporter: Reporter) -> Output:
    baseline = job.pins.baseline
    with Scorer(job, reporter) as scorer:
        scorer.answer_all((baseline, test) for test in scorer.tests)
        scores = {test.task.name: scorer.score(baseline, test) for test in scorer.tests}
    ModelScores(weights=baseline.identity, tasks=scores).write(job.out / SCORES)
    results = [(test.task, scores[test.task.name].score(test.task)) for test in scorer.tests]
    (job.out / PAGE).write_text(baseline_page(baseline.name, results), encoding="utf-8")
    tasks = {t.name: TaskScore(score=s, agreement_with=t.agreement_with) for t, s in results}
    metrics = BaselineMetrics(tasks=tasks)
    return Output(identity=hash_file(job.out / SCORES), metrics=metrics.as_json())


def build(job: GateJob, reporter: Reporter) -> Output:
    report = judge(job, reporter, entry_weights(job.inputs.checkpoint, job.pins.base))
    parts = {"verdict", "weights", "tasks", "earlier", "confidence"}
    findings = report.model_dump(mode="json", include=parts)
    notices = (*report.live_fails, *report.notices)
    return Output(
        identity=hash_value(findings), metrics=report.metrics().as_json(), notices=notices
    )


def judge(
    job: GateJob,
    reporter: Reporter,
    weights: Weights,
    export: Export | None = None,
    unquantized: Entry | None = None,
) -> Report:
    """Scores `weights`, and writes their scores, report, pages and probes into the job's folder.

    Quantized weights come with their `export`, and with the report on the `unquantized` ones.
    """
    baseline = ModelScores.read(job.inputs.baseline_report.path / SCORES)
    scored = [Rival("baseline", job.pins.baseline.name, baseline)]
    if unquantized:
        scores = ModelScores.read(unquantized.path / SCORES)
        scored.append(Rival("unquantized", "checkpoint", scores))
    releases, missing = _earlier(job)
    live = next((each for each in job.references if each.role == "live" and not each.damage), None)
    with Scorer(job, reporter) as scorer:
        releases = [replace(each, accepted=scorer.with_values(each.accepted)) for each in releases]
        taught = job.inputs.teacher_answers
        teacher = TeacherComparison(scorer, taught) if taught else None
        if teacher:
            teacher.time_student(weights)
        scorer.probes(weights).write(job.out / PROBES)
        answering, shards = scorer.answering, job.inputs.dataset_shards.path
        calibrated = (
            calibrate(scorer, weights, inherited_prompts(job)) if answering.labels else None
        )
        for release in (each for each in releases if each.role == "live"):
            missing += lost_answers(scorer, job.inputs, weights, release)
        trained = None
        if live:
            trained = trained_by_both(
                shards, live.folder, scorer.tests, scorer.sieve, answering.labels
            )
        case = Case(
            job.invocation.file,
            weights,
            scorer.tests,
            scored,
            releases,
            missing,
            trained,
            answering,
        )
        if live and (unquantized or EVAL_REPORT.placement(job.recipe) == "device"):
            found, shadow = Shadowing(job, scorer, weights, live).assess(case, unquantized)
        else:
            scorer.answer_all(to_be_scored(case))
            found, shadow = score_and_assess(case, scorer.score), None
        beside = teacher.results(found.scores) if teacher else {}
    report = found.report
    notices = [*Tasks.read(job.inputs.eval_items.path / TASKS).notices, *scorer.sieve.notices]
    notices += replaced_notices(job.inputs.source_rows)
    notices += job.inputs.answering.manifest.output.notices
    notices += taught.manifest.output.notices if taught else ()
    notices += [notice for each in releases for notice in each.notices]
    notices += teacher.notices if teacher else ()
    notices += agreement_caveats(scorer.tests)
    if job.recipe.data.generate:
        notices += without_teacher(scorer.tests)
    notices += label_caveats(scorer.tests, answering.labels)
    judging = None
    if job.inputs.judge_test:
        results = read_judge_results(job.inputs.judge_test)
        judging = judging_of(results, scorer.tests, found.scores)
        notices += [str(suite) for suite in results.suites if suite.faults]
    answering.write(job.out / ANSWERING)
    if calibrated:
        notices += calibrated.notices()
        calibrated.calibration.write(job.out / CALIBRATION)
        calibrated.on.write(job.out / CALIBRATED_ON)
    notices += [
        f"An operator replaced the test that {each.weights.name} was accepted on: {reason}"
        for each in job.references
        if each.role == "live" and (reason := each.new_test_reason)
    ]
    notices += caveats(job.recipe, report, found.scores)
    if not any(each.accepted.tests for each in releases):
        notices += weak_baselines([test.task for test in scorer.tests], baseline)
    lost_live = bool(job.references) and not any(each.role == "live" for each in releases)
    extras = {
        "recipe": job.invocation.file.name,
        "against_live": tuple(against_live(report)),
        "new_data": Findings.read(job.inputs.data_check.path / FINDINGS).new,
        "advice": tuple(advice(job.invocation.file.name, report, lost_live=lost_live)),
        "notices": tuple(notices),
        "trend": _trend(job.invocation),
        "export": export,
        "confidence": calibrated.confidence if calibrated else None,
        "side_by_side": beside,
        "judging": judging,
        "shadow": shadow,
    }
    report = report.model_copy(update=extras)
    found.scores.write(job.out / SCORES)
    found.accepted.write(job.out / ACCEPTED)
    report.write(job.out / REPORT)
    write_pages(report, job.out)
    return report


def _earlier(job: GateJob) -> tuple[list[Earlier], list[str]]:
    """The releases that can be compared with, and why any other cannot."""
    releases, missing = [], []
    unreadable = set()
    invocation = job.invocation
    exclusions = Exclusions.of(invocation.home, invocation.file.name, job.pins.items.excluded)
    for reference in job.references:
        if reference.release.number in unreadable:
            continue
        try:
            accepted = read_redacted(reference, invocation).without(exclusions)
            AsServed(reference, invocation).require_values()
        except MissingEvidenceError as error:
            unreadable.add(reference.release.number)
            title = f"{TITLES[reference.role]} ({reference.weights.name})"
            missing.append(f"Nothing can be compared with {title}: {error}.")
            continue
        rows = read_trained_rows(reference, invocation.store, job.inputs.source_rows)
        seen = prompts_in(rows)
        is_new = reference.new_test_reason is not None
        notices: list[str] = []
        if reference.role == "live" and has_written_items(accepted):
            today = Revisions(RowTable(job.inputs.source_rows.path))
            accepted, notices = without_outdated(accepted, reference.weights.name, rows, today)
        releases.append(Earlier(reference.role, reference.weights, accepted, seen, is_new, notices))
    if live := next((each.accepted for each in releases if each.role == "live"), None):
        releases = [replace(each, accepted=following(each.accepted, live)) for each in releases]
    return releases, missing


def _trend(invocation: Invocation) -> tuple[PastRelease, ...]:
    snapshot = invocation.registry.snapshot()
    past = []
    for release in snapshot.releases[-RELEASES_SHOWN:]:
        standing = {
            "live": release == snapshot.live,
            "champion": release == snapshot.champion,
            "rolled back": release.number in snapshot.state.rolled_back,
            "promoted over a refusal": release.override_reason is not None,
            "ungated": release.verdict == "ungated",
        }
        past.append(
            PastRelease(
                number=release.number,
                created_at=release.created_at,
                scores=release.scores,
                agreements=tuple(release.agreement_with),
                standing=", ".join(word for word, holds in standing.items() if holds),
            )
        )
    return tuple(past)
