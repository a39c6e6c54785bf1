"""How an answer to a suite's item is marked, from 0 to 1."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.functions import function_file, load_function
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.eval_sets.answers import (
    Call,
    plain_answer,
    read_calls,
    read_json,
    same_json,
)
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.evaluate.pins import SuitePin, metric_place

Metric = Callable[[str, Item], float]


def exact_match(answer: str, item: Item) -> float:
    return float(plain_answer(answer) == plain_answer(item.reference))


def contains(answer: str, item: Item) -> float:
    return float(plain_answer(item.reference).casefold() in plain_answer(answer).casefold())


def json_match(answer: str, item: Item) -> float:
    return float(same_json(read_json(answer), read_json(item.reference)))


def tool_call(answer: str, item: Item) -> float:
    """The same calls, in any order; or, where the reference makes none, no call."""
    made, wanted = read_calls(answer, item.tools), expected_calls(item)
    if made is None or len(made) != len(wanted):
        return 0.0
    for name, arguments in wanted:
        match = (n for n, call in enumerate(made) if same_json([*call], [name, arguments]))
        if (found := next(match, None)) is None:
            return 0.0
        del made[found]
    return 1.0


def expected_calls(item: Item) -> list[Call]:
    if calls := (item.reply or {}).get("tool_calls"):
        return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return read_calls(item.reference, item.tools) or []


BUILT_IN: dict[str, Metric] = {
    metric.__name__: metric for metric in (exact_match, contains, json_match, tool_call)
}


def metric_of(suite: SuitePin) -> Metric:
    if suite.metric in BUILT_IN:
        return BUILT_IN[suite.metric]
    assert suite.metric_file is not None, "a function's file is pinned"
    place = metric_place(suite.metric, suite.name)
    return _checked(load_function(suite.metric, suite.metric_file, place, suite.metric_code), place)


def marker_of(test: TestSet, file: RecipeFile) -> Metric:
    """A user's function runs from the code that the test keeps, if it keeps any."""
    name = test.task.metric
    if name in BUILT_IN:
        return BUILT_IN[name]
    place = metric_place(name, test.task.name)
    try:
        path = function_file(name, file, place)
    except UsageError:
        if test.metric_code is None:
            raise
        path = file.path.parent.joinpath(*name.partition(":")[0].split(".")).with_suffix(".py")
    return _checked(load_function(name, path, place, test.metric_code), place)


def _checked(function: Callable[..., Any], place: str) -> Metric:
    wants_messages = "messages" in inspect.signature(function).parameters

    def metric(answer: str, item: Item) -> float:
        extra = {"messages": list(item.messages)} if wants_messages else {}
        try:
            mark = function(answer, item.reference, **extra)
        except Exception as error:
            raise UsageError(f"{place} failed on the answer {answer[:80]!r}: {error!r}") from None
        mark = mark.item() if hasattr(mark, "item") else mark
        # A NaN is let through, for the gate to refuse.
        if not isinstance(mark, numbers.Real) or float(mark) < 0 or float(mark) > 1:
            raise UsageError(f"{place} gave {mark!r}. It must give a number from 0 to 1.")
        return float(mark)

    return metric
