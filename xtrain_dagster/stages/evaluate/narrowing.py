"""What new labels, a schema or a cap would take from a release's clients, and no score shows."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet
from xtrain_dagster.stages.data.schema_rows import SchemaRows
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.stages.evaluate.build_answering import own_groups
from xtrain_dagster.stages.evaluate.evidence import Earlier
from xtrain_dagster.stages.evaluate.held import is_generated, is_held, some_answers
from xtrain_dagster.stages.evaluate.rules import MARGIN
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.stages import GateInputs
from xtrain_dagster.stages.evaluate.suites import own_task

OWN_ROWS, MOST_ROWS = "the recipe's rows", 2000


@dataclass(frozen=True)
class AnswerLimits:
    """Which answers a model can give as it is served."""

    answering: Answering
    count_tokens: Callable[[str], int]

    def ruled_out_by(self, item: Item) -> str | None:
        """The field of the recipe that keeps the model from giving the item's answer."""
        if self.answering.labels:
            return None if plain_answer(item.label) in self._labels else "data.labels"
        if self._schema:
            try:
                self._schema.answer(item.reference, strict=True)
            except BadRowError:
                return "data.answer_schema"
        cap, reply = self.answering.max_new_tokens, item.reply or {}
        written = (reply.get("reasoning_content") or "") + (reply.get("content") or item.reference)
        return "eval.max_new_tokens" if cap and self.count_tokens(written) > cap else None

    @cached_property
    def _labels(self) -> set[str]:
        return {*map(plain_answer, self.answering.labels)}

    @cached_property
    def _schema(self) -> SchemaRows | None:
        schema = self.answering.answer_schema
        return None if schema is None else SchemaRows(json.dumps(schema), strict=True)


def lost_answers(
    scorer: Scorer, inputs: GateInputs, candidate: Weights, live: Earlier
) -> Iterator[str]:
    """By the live release's test; where that is lm-eval's tasks alone, by the recipe's rows."""
    before, now = (
        AnswerLimits(scorer.answering_of(each), partial(_count_tokens, scorer, each))
        for each in (live.weights, candidate)
    )
    is_excused = live.accepted.answering == inputs.answering.identity
    if is_excused or not live.accepted.tests or before.answering == now.answering:
        return
    own = [test for test in live.accepted.tests if test.task.source != "harness"]
    for test in own or [_own_rows(inputs)]:
        yield from no_longer_answered(test, live.weights.name, before, now)


def no_longer_answered(
    test: TestSet, name: str, before: AnswerLimits, now: AnswerLimits
) -> Iterator[str]:
    """`before` are the limits of the release of that name."""
    if is_generated(test):  # Its scores show the rest.
        old, new = before.answering.labels, now.answering.labels
        was_served = not old or is_held(test, old)
        if test.items and was_served and new and not is_held(test, new):
            yield (
                f"{test.task.name}: {name} was accepted on it, and the candidate answers only with "
                "data.labels, none of which is one of its answers."
            )
        return
    items = [item for item in test.items if item.reference]
    ruled_out = ((item, now.ruled_out_by(item)) for item in items)
    lost = [(item.label, by) for item, by in ruled_out if by and not before.ruled_out_by(item)]
    if 100 * len(lost) > MARGIN * len(items):
        answers, fields = zip(*lost, strict=True)
        yield (
            f"{test.task.name}: {len(lost):,} of {len(items):,} rows have an answer that {name} "
            f"can give and the candidate cannot, because of {' and '.join(sorted({*fields}))}: "
            f"{some_answers(answers)}."
        )


def _count_tokens(scorer: Scorer, weights: Weights, text: str) -> int:
    tokenizer = scorer.asker(weights).encoder.template.tokenizer
    return len(tokenizer.encode(text, add_special_tokens=False))


def _own_rows(inputs: GateInputs) -> TestSet:
    rows = (row for group in own_groups(inputs) for row in rows_in(group))
    items = tuple(item for row in islice(rows, MOST_ROWS) for item in turn_items(OWN_ROWS, row))
    return TestSet(task=own_task(OWN_ROWS, "suite", "loss", items), items=items, marking=Marking())
