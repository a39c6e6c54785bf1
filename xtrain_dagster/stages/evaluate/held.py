"""Which tests a model answers with labels only, as its release is served."""

from collections.abc import Iterator, Sequence

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet, answers_recur


def is_generated(test: TestSet) -> bool:
    """Whether it marks what a client would get. A loss and lm-eval's tasks measure the weights."""
    return test.task.source == "suite" and test.task.metric != "loss"


def is_held(test: TestSet, labels: Sequence[str]) -> bool:
    """A suite that no label could answer is left free, or every model would score nothing."""
    if not labels or not is_generated(test) or test.task.metric == "tool_call":
        return False
    names = {plain_answer(label).casefold() for label in labels}
    wanted = {plain_answer(item.reference).casefold() for item in test.items}
    if names & wanted or (test.is_judged and "" in wanted):
        return True
    if test.task.metric == "contains":
        return all(any(each in name for name in names) for each in wanted)
    return ":" in test.task.metric and answers_recur(test.items)


def some_answers(answers: Sequence[str]) -> str:
    return first_few([repr(each[:80]) for each in dict.fromkeys(answers)])


def label_caveats(tests: Sequence[TestSet], labels: Sequence[str]) -> Iterator[str]:
    known = {*map(plain_answer, labels)}
    for test in filter(is_generated, tests if labels else ()):
        name = test.task.name
        if not is_held(test, labels):
            yield (
                f"{name}: none of its answers is a label, so it was answered freely. That checks "
                "the weights: the release itself answers only with labels."
            )
        elif test.task.metric == "exact_match":
            others = [item.label for item in test.items if plain_answer(item.label) not in known]
            if others:
                yield (
                    f"{name}: {len(others):,} of {test.task.items:,} items cannot be answered "
                    f"right, because their answer is no label: {some_answers(others)}."
                )
