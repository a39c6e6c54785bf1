"""Which models are scored on which items, so that no change to a test lets a worse one through."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.release import Role
from xtrain_dagster.stages.data.eval_sets.accepted import (
    Accepted,
    MissingEvidenceError,
    accepted_on,
)
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.gate import Rival, assess
from xtrain_dagster.stages.evaluate.metrics import exact_match, marker_of
from xtrain_dagster.stages.evaluate.report import TITLES, Report
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores

FEWEST_UNSEEN = 20

Score = Callable[[Weights, TestSet], TaskScores]
"""Raises MissingEvidenceError for a release's test that cannot be asked any more."""


@dataclass(frozen=True)
class Earlier:
    """A release to compare with."""

    role: Role
    weights: Weights
    accepted: Accepted
    trained_on: Container[int] = ()
    """The hashes of the prompts that it has seen."""
    has_new_test: bool = False
    """It may score nothing on that, and is then no bar to anything."""
    notices: Sequence[str] = ()
    """What has become of its test."""


@dataclass(frozen=True)
class Case:
    file: RecipeFile
    candidate: Weights
    today: Sequence[TestSet]
    scored: Sequence[Rival] = ()
    """The baseline and, for an export, the unquantized candidate."""
    releases: Sequence[Earlier] = ()
    missing: Sequence[str] = ()
    """Why a release is not among them, and any other reason to refuse that no score shows."""
    trained: TestSet | None = None
    """Rows that the candidate and the live release were both trained on."""
    answering: Answering = field(default_factory=Answering)
    """The candidate's."""


@dataclass(frozen=True)
class GateResult:
    report: Report
    scores: ModelScores
    accepted: Accepted
    """What the candidate keeps, should it be released."""


def score_and_assess(case: Case, score: Score) -> GateResult:
    """Asks for one model's scores after another's, since only one is loaded at a time."""
    recipe, missing = case.file.recipe, list(case.missing)
    live = next((each for each in case.releases if each.role == "live"), None)
    own = {test.task.name: score(case.candidate, test) for test in case.today}
    tests = list(case.today)
    if live:
        missing += _too_few_left(live)
    for test, as_today in _earlier_tests(case):
        try:
            scores = score(case.candidate, as_today)
        except MissingEvidenceError as error:
            missing.append(f"{test.task.name} cannot be scored: {error}.")
            continue
        own[test.task.name] = scores.model_copy(update={"fingerprint": test.task.fingerprint})
        tests.append(test)

    rules = Rules([t.task for t in tests], recipe.eval.regression, recipe.quantize.threshold_pct)
    rivals = [*case.scored, *(_rival(each, tests, rules, score) for each in case.releases)]
    trivial = _trivial(case)
    if live is None or not live.accepted.tests or live.has_new_test:
        rivals.append(trivial)
    items = {test.task.name: test.items for test in tests}
    scores_now = ModelScores(weights=case.candidate.identity, tasks=own)
    report = assess(rules, scores_now, rivals, items)
    changes: dict[str, object] = {"live_fails": tuple(_live_fails(case, rules, [*rivals, trivial]))}
    if missing:
        reasons = (*missing, *report.reasons)
        changes |= {"verdict": "fail", "reasons": reasons, "beats_champion": False}
    counted = [test for test in case.today if rules.counts(test.task)]
    accepted = accepted_on(counted, case.answering.system_prompt, live.accepted if live else None)
    return GateResult(report.model_copy(update=changes), scores_now, accepted)


def to_be_scored(case: Case) -> Iterator[tuple[Weights, TestSet]]:
    """What `score_and_assess` will ask for, one model after another."""
    earlier = [*_earlier_tests(case)]
    for test in (*case.today, *(as_today for _, as_today in earlier)):
        yield case.candidate, test
    rules = Rules((), case.file.recipe.eval.regression)
    for release in case.releases:
        for test in (*case.today, *(test for test, _ in earlier)):
            if rules.applies(test.task, release.role):
                yield release.weights, test


def _too_few_left(live: Earlier) -> Iterator[str]:
    for test in live.accepted.tests:
        if test.erased > test.task.items:
            yield (
                f"{test.task.name}: {test.erased:,} of the items that {live.weights.name} was "
                f"accepted on are excluded, and {test.task.items:,} are too few to judge by."
            )


def _earlier_tests(case: Case) -> Iterator[tuple[TestSet, TestSet]]:
    """Each as its release is asked it, and as the candidate is: under its own system prompt."""
    prompt, names, asked = case.answering.system_prompt, Counter[str](), set()
    for release in sorted(case.releases, key=lambda each: each.role != "live"):
        if release.weights.name in asked:
            continue
        asked.add(release.weights.name)
        accepted = release.accepted
        for test, as_today in zip(accepted.tests, accepted.asked_with(prompt), strict=True):
            is_asked = as_today.items == test.items and any(t.covers(test) for t in case.today)
            if is_asked or not test.task.items:
                continue
            name = f"{test.task.name} of {release.weights.name}"
            names[name] += 1
            if names[name] > 1:
                name += f" ({names[name]})"
            of = test.task.of or test.task.name
            yield test.with_task(name=name, of=of, basis=release.role), as_today
    if case.trained:
        yield case.trained, case.trained


def _rival(release: Earlier, tests: Sequence[TestSet], rules: Rules, score: Score) -> Rival:
    scores, unseen = {}, {}
    for test in (test for test in tests if rules.applies(test.task, release.role)):
        scores[test.task.name] = score(release.weights, test)
        if test.task.source != "harness" and test.task.basis != "trained":
            fresh = [
                n for n, item in enumerate(test.items) if item.origin not in release.trained_on
            ]
            # Items that it was trained on raise its score. If few others are left, that is safer.
            if min(FEWEST_UNSEEN, len(test.items)) <= len(fresh) < len(test.items):
                unseen[test.task.name] = fresh
    scored = ModelScores(weights=release.weights.identity, tasks=scores)
    return Rival(release.role, release.weights.name, scored, unseen)


def _trivial(case: Case) -> Rival:
    """It gives every item of a suite that suite's commonest answer.

    No judge is paid to mark that: it is right where it is the reference.
    """
    scores = {}
    for test in case.today:
        if test.task.source == "suite" and test.task.unit == "points":
            # Under a judge, an item may have no reference.
            given = (item.reference for item in test.items if item.label or not test.is_judged)
            references = Counter(given)
            answer = references.most_common(1)[0][0] if references else ""
            mark = _is_the_reference if test.is_judged else marker_of(test, case.file)
            points = [100 * mark(answer, item) for item in test.items]
            scores[test.task.name] = TaskScores.of_marks(test.task, points)
    return Rival("trivial", "the same for every item", ModelScores(weights="", tasks=scores))


def _is_the_reference(answer: str, item: Item) -> float:
    return exact_match(answer, item) if item.label else 0.0


def _live_fails(case: Case, rules: Rules, rivals: Sequence[Rival]) -> Iterator[str]:
    """What today's test would say of the live release, were that the candidate."""
    live = next((rival for rival in rivals if rival.role == "live"), None)
    if live is None:
        return
    others = {r.role: r for r in rivals if r.name != live.name and r.role != "unquantized"}
    today = replace(rules, tasks=[test.task for test in case.today])
    items = {test.task.name: test.items for test in case.today}
    for reason in assess(today, live.scores, [*others.values()], items).reasons[:1]:
        yield (
            f"{TITLES['live'].capitalize()} ({live.name}) fails today's test itself, and is still "
            f"live. {reason} If the test is right, see: xtrain rollback {case.file.name}"
        )
