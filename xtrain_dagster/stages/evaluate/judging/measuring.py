"""How often a judge is right, and how often it must be."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from scipy.stats import binom, fisher_exact

from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.wording import normalise
from xtrain_dagster.stages.evaluate.judging.marking import Mark, marks_of
from xtrain_dagster.stages.evaluate.judging.people import FIELD, PersonsVerdict
from xtrain_dagster.stages.evaluate.judging.planted import Planted
from xtrain_dagster.stages.evaluate.judging.prompt import Attempt
from xtrain_dagster.stages.evaluate.judging.results import (
    KindResult,
    Misjudged,
    PeopleAgreement,
    SuiteResult,
)
from xtrain_dagster.stages.evaluate.judging.trials import Trial

GOOD_ERROR_RATE = 0.05
FALSE_ALARMS = 0.003
"""How often a judge with that rate may miss one bar."""
CHANCE_LEVEL = 0.05
EXAMPLES, EXAMPLE_CHARACTERS = 3, 200
UNMEASURED = (
    "cannot be measured, because neither the suite nor the data has a right answer to show it. "
    f"Give some of the suite's prompts a reference answer, or set {FIELD}"
)


def run_trial(judge: Respondent, trial: Trial) -> SuiteResult:
    if not trial.is_measurable:
        return SuiteResult(suite=trial.suite, faults=(UNMEASURED,))
    note = f"Testing the judge on {trial.suite}"
    marks = iter(marks_of(judge, trial.attempts, trial.rubric, note))
    kinds = [_on_kind(each, [*islice(marks, len(each.attempts))]) for each in trial.planted]
    people = agreement(trial.verdicts, [*marks]) if trial.verdicts else None
    faults = tuple(_faults(kinds, people))
    return SuiteResult(suite=trial.suite, kinds=tuple(kinds), people=people, faults=faults)


def errors_allowed(asked: int) -> int:
    """As many as a good judge may make by bad luck, but always less than half."""
    return min(int(binom.isf(FALSE_ALARMS, asked, GOOD_ERROR_RATE)), (asked - 1) // 2)


def agreement(verdicts: Sequence[PersonsVerdict], marks: Sequence[Mark]) -> PeopleAgreement:
    people = [each.is_acceptable for each in verdicts]
    judges = [each.is_acceptable for each in marks]
    share, kappa = _share_and_kappa(people, judges)
    by_substring: tuple[float | None, float | None] = (None, None)
    if any(each.attempt.references for each in verdicts):
        by_substring = _share_and_kappa(people, [_holds_reference(v.attempt) for v in verdicts])
    pairs = Counter(zip(people, judges, strict=True))
    table = [[pairs[person, judge] for judge in (True, False)] for person in (True, False)]
    is_clear = bool(fisher_exact(table, alternative="greater").pvalue < CHANCE_LEVEL)
    return PeopleAgreement(
        answers=len(people),
        agreement=share,
        kappa=kappa,
        # On a handful of answers, not even a perfect judge is clearly better.
        beats_chance=is_clear or people == judges,
        substring_agreement=by_substring[0],
        substring_kappa=by_substring[1],
    )


def _on_kind(planted: Planted, marks: Sequence[Mark]) -> KindResult:
    wrong = [
        Misjudged(
            id=attempt.id,
            prompt=attempt.prompt[:EXAMPLE_CHARACTERS],
            answer=attempt.answer[:EXAMPLE_CHARACTERS],
            reason=mark.reason[:EXAMPLE_CHARACTERS],
        )
        for attempt, mark in zip(planted.attempts, marks, strict=True)
        if mark.is_acceptable != planted.is_right
    ]
    return KindResult(
        kind=planted.kind,
        is_right=planted.is_right,
        asked=len(marks),
        errors=len(wrong),
        allowed=errors_allowed(len(marks)),
        examples=tuple(wrong[:EXAMPLES]),
    )


def _faults(kinds: Sequence[KindResult], people: PeopleAgreement | None) -> Iterator[str]:
    failed = [str(each) for each in kinds if each.errors > each.allowed]
    yield from failed
    asked, errors = sum(each.asked for each in kinds), sum(each.errors for each in kinds)
    if errors and not failed and errors > (allowed := errors_allowed(asked)):
        yield f"marked {errors} of all {asked} planted answers wrongly (at most {allowed} may be)"
    if people and not people.beats_chance:
        yield f"is no better than chance: it {people}"


def _share_and_kappa(people: Sequence[bool], other: Sequence[bool]) -> tuple[float, float]:
    """Cohen's. `people` has both verdicts, so chance alone never agrees on all."""
    count = len(people)
    share = sum(a == b for a, b in zip(people, other, strict=True)) / count
    first, second = sum(people) / count, sum(other) / count
    by_chance = first * second + (1 - first) * (1 - second)
    return share, (share - by_chance) / (1 - by_chance)


def _holds_reference(attempt: Attempt) -> bool:
    """Whatever the case and the punctuation."""

    def bare(text: str) -> str:
        return " ".join(re.findall(r"\w+", normalise(text)))

    return any(each in bare(attempt.answer) for each in map(bare, attempt.references) if each)
