"""What a run would ask of its judge, for `xtrain plan`."""

from collections.abc import Iterator
from dataclasses import replace

from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.recipe.evaluation import JUDGED, Suite
from xtrain_dagster.stages.asking.request import Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.asking.shares import Share
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, Item, read_items
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS
from xtrain_dagster.stages.evaluate.judging.marking import judge_of, requests_for
from xtrain_dagster.stages.evaluate.judging.pins import JUDGE_FIELD
from xtrain_dagster.stages.evaluate.judging.prompt import attempt_at, whole_reference
from xtrain_dagster.stages.evaluate.judging.trials import trial_on
from xtrain_dagster.stages.evaluate.own_rows import OwnRows
from xtrain_dagster.stages.evaluate.pins import ScorePins
from xtrain_dagster.stages.evaluate.stages import JUDGE_TEST
from xtrain_dagster.stages.evaluate.suites import read_suite

NOT_KNOWN = "the held-out rows are not known yet"
ASSUMED = "if no answer has been marked before, and each is as long as its reference"


def of_test(run: Builder) -> Iterator[Share]:
    source, shards = run.find(SOURCE_ROWS), run.find(DATASET_SHARDS)
    rows = OwnRows(source.path, shards.path) if source and shards else None
    for suite, items in _suites(run):
        purpose = f"its test on {suite.name}"
        if items is None:
            yield Share(JUDGE_FIELD, purpose, None, NOT_KNOWN)
            continue
        judge, pin = _judge(run), _pins(run).judge
        people = pin.people(run.invocation) if pin else []
        trial = trial_on(suite.name, suite.rubric, items, people, rows)
        if rows is None and not trial.is_measurable:
            yield Share(JUDGE_FIELD, purpose, None, "the training rows are not known yet")
            continue
        requests = requests_for(judge.model, trial.attempts, suite.rubric)
        yield Share(JUDGE_FIELD, purpose, judge.estimate(requests))


def of_one_model(run: Builder) -> Iterator[Share]:
    return _marks(run, 1)


def of_gate(run: Builder) -> Iterator[Share]:
    """The candidate, the live release and the champion."""
    releases = run.invocation.registry.snapshot()
    numbers = {each.number for each in (releases.live, releases.champion) if each}
    return _marks(run, 1 + len(numbers))


def _marks(run: Builder, models: int) -> Iterator[Share]:
    for suite, items in _suites(run):
        purpose = f"marks on {suite.name}"
        if items is None:
            yield Share(JUDGE_FIELD, purpose, None, NOT_KNOWN)
            continue
        judge, attempts = _judge(run), [attempt_at(item, whole_reference(item)) for item in items]
        # The answers are not known yet, so none may pass for one that is stored.
        requests: list[Request] = [
            replace(request, variant=f"model {n}")
            for request in requests_for(judge.model, attempts, suite.rubric)
            for n in range(models)
        ]
        yield Share(JUDGE_FIELD, purpose, judge.estimate(requests), ASSUMED, is_most=True)


def _suites(run: Builder) -> Iterator[tuple[Suite, list[Item] | None]]:
    """The judged ones, with their items where those can be known."""
    invocation = run.invocation
    if JUDGE_TEST.name not in run.pins:
        return
    pins = _pins(run).items
    exclusions = Exclusions.of(invocation.home, invocation.file.name, pins.excluded)
    for suite, pin in zip(invocation.recipe.eval.suites, pins.suites, strict=True):
        if suite.metric == JUDGED and pin.path:
            data, redactor = invocation.recipe.data, invocation.redactor
            yield suite, read_suite(pin, data, exclusions, redactor=redactor)[1]
        elif suite.metric == JUDGED:
            shards = run.find(DATASET_SHARDS)
            yield suite, read_items(shards.path).get(HELD_OUT) if shards else None


def _pins(run: Builder) -> ScorePins:
    pins = run.pins[JUDGE_TEST.name]
    assert isinstance(pins, ScorePins)
    return pins


def _judge(run: Builder) -> Respondent:
    pin = _pins(run).judge
    assert pin is not None, "a judged suite requires one"
    return judge_of(pin.model, run.invocation, Silence())
