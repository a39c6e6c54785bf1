"""Builds `eval_report`, and puts quantized weights through the same gate."""

from collections.abc import Iterator

from xtrain_dagster.evaluate.baseline import weak_baselines
from xtrain_dagster.evaluate.gate import Rival, Rules, decide
from xtrain_dagster.evaluate.pages import write_pages
from xtrain_dagster.evaluate.pins import ScorePins
from xtrain_dagster.evaluate.probes import PROBES
from xtrain_dagster.evaluate.report import Export, PastRelease, Report
from xtrain_dagster.evaluate.scorer import Scorer
from xtrain_dagster.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.evaluate.verdict import REPORT
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.models.weights import Weights, entry_weights
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Job, Reporter
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.store.entry import Output

RELEASES_SHOWN = 60


def build(job: Job[ScorePins], reporter: Reporter) -> Output:
    report = judge(job, reporter, entry_weights(job.inputs["checkpoint"], job.pins.base))
    findings = report.model_dump(mode="json", include={"verdict", "weights", "tasks"})
    return Output(identity=hash_value(findings), metrics=report.metrics(), notices=report.notices)


def judge(
    job: Job[ScorePins], reporter: Reporter, weights: Weights, export: Export | None = None
) -> Report:
    """Scores `weights`, and writes their scores, report, pages and probes into the job's folder."""
    recipe = job.recipe
    baseline = _kept_scores(job, "baseline_report")
    rivals = [Rival("baseline", job.pins.baseline.name, baseline)]
    with Scorer(job, reporter) as scorer:
        rules = Rules(scorer.tasks, recipe.eval.regression, recipe.quantize.threshold_pct)
        scores = scorer.scores(weights, scorer.tasks)
        scorer.probes(weights).write(job.out / PROBES)
        for reference in job.references:
            theirs = scorer.scores(reference.weights, rules.tasks_for(reference.role))
            rivals.append(Rival(reference.role, reference.weights.name, theirs))
    if export:
        rivals.append(Rival("unquantized", "checkpoint", _kept_scores(job, "eval_report")))
    report = decide(rules, scores, rivals, scorer.items)
    notices = [*scorer.notices, *weak_baselines(scorer.tasks, baseline)]
    notices += _caveats(job, rules, report, scores)
    extras = {"recipe": job.launch.file.name, "trend": _trend(job.launch), "export": export}
    report = report.model_copy(update={"notices": tuple(notices), **extras})
    scores.write(job.out / SCORES)
    report.write(job.out / REPORT)
    write_pages(report, job.out)
    return report


def _kept_scores(job: Job[ScorePins], stage: str) -> ModelScores:
    return ModelScores.read(job.inputs[stage].path / SCORES)


def _caveats(job: Job[ScorePins], rules: Rules, report: Report, own: ModelScores) -> Iterator[str]:
    if report.verdict == "ungated":
        yield (
            "No task or validation set can refuse this model, so it is ungated and is never sent "
            "out. Add eval.suites, eval.harness.tasks or data.eval_split."
        )
    listed = {task.name for task in rules.tasks}
    for name in sorted(job.recipe.eval.regression.per_task.keys() - listed):
        yield f"eval.regression.per_task.{name} did not apply, because that task was not scored."
    for each in (each for each in report.tasks if each.score is not None):
        name = each.task.name
        if cut := own.tasks[name].cut_prompts:
            yield f"{name}: {cut} prompts were too long for the model, and lost their beginning."
        blind = each.comparisons and all(c.detectable_drop is None for c in each.comparisons)
        if blind and each.task in rules.counted("live"):
            yield (
                f"{name}: with {each.task.items} items no drop can be clear, so only the baseline "
                "can refuse a model. Add items."
            )


def _trend(launch: Launch) -> tuple[PastRelease, ...]:
    snapshot = Registry(launch.home.releases / launch.file.name).snapshot()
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
                standing=", ".join(word for word, holds in standing.items() if holds),
            )
        )
    return tuple(past)
