"""Which items a model's chat template can render, found with its tokenizer alone."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.data.values import BadRowError

if TYPE_CHECKING:
    from xtrain_dagster.stages.data.tokens.encoder import Encoder

MOST_LEFT_OUT = 0.5
"""A small test may by chance get many of the few rows that do not fit."""


class Asker:
    def __init__(self, weights: Weights, model: Model) -> None:
        self.weights, self.model = weights, model

    @cached_property
    def encoder(self) -> "Encoder":
        from xtrain_dagster.models.tokenizer import load_tokenizer
        from xtrain_dagster.stages.data.tokens.encoder import Encoder

        return Encoder(load_tokenizer(self.weights, self.model), self.model)

    def misfit(self, item: Item, metric: str | None = None) -> str | None:
        """Why that metric cannot score it. Without one, why it could not be trained on."""
        if item.reply is None:
            return None
        try:
            if metric in (None, "loss"):
                turns = [*item.messages, item.reply]
                self.encoder.sequences(turns, item.tools, proved=metric is None)
            else:
                self.encoder.prompt(item.messages, item.tools)
        except BadRowError as error:
            return str(error)
        return None

    def obstacle(self, test: TestSet) -> str | None:
        """Why the model cannot be scored on all of the test."""
        name, metric = self.weights.name, test.task.metric
        for item in test.items:
            if cause := self.misfit(item, metric):
                return (
                    f"{name} cannot be asked one of its items, {item.id} "
                    f"({item.prompt[:60]!r}): {cause.rstrip('.')}"
                )
        if metric == "tool_call":
            from xtrain_dagster.stages.asking.reading import ReplyReader

            if ReplyReader(self.encoder.writer).of_calls is None:
                return f"tool_call cannot read the form in which {name} writes its calls"
        return None

    def require_labels(self, answering: Answering, *, samples: bool) -> None:
        """`samples`: it is trained on answers of its own, so no row shows whether it reasons."""
        from xtrain_dagster.stages.asking.label_tokens import label_tree
        from xtrain_dagster.stages.asking.reading import ReplyReader

        encoder = self.encoder
        label_tree(encoder, answering.labels, answering.spellings)
        if samples and ReplyReader(encoder.writer).thinks_after(encoder.generation_prompt):
            raise UsageError(
                f"data.labels: {self.weights.name} would be trained to reason before it answers, "
                "and a model that is held to labels answers at once. Remove data.labels, or set "
                "model.chat_template_kwargs: {enable_thinking: false}."
            )


class HeldOutSieve:
    """Leaves out the held-out rows that tokenising would drop, for every model alike."""

    def __init__(self, base: Weights, baseline: Weights, model: Model) -> None:
        self.askers = [Asker(base, model)]
        if baseline != base:
            self.askers.append(Asker(baseline, model))
        self.notices: list[str] = []

    def fitting(self, name: str, items: list[Item]) -> list[Item]:
        causes = self.misfits(items)
        if not causes:
            return items
        total, (first, cause) = len({item.row_id for item in items}), next(iter(causes.items()))
        found = f"{name}: {len(causes):,} of {total:,} held-out rows do not fit the chat template"
        example = f"Row {first}: {cause.rstrip('.')}. To find a row: xtrain data why ID"
        if len(causes) > MOST_LEFT_OUT * total:
            raise UsageError(f"{found}. Mend them, or set model.chat_template. {example}")
        self.notices.append(f"{found}, and are not scored: {first_few([*causes])}. {example}")
        return [item for item in items if item.row_id not in causes]

    def misfits(self, items: Iterable[Item]) -> dict[str, str]:
        """The causes, by the row's id."""
        causes = ((item, asker.misfit(item)) for item in items for asker in self.askers)
        return {item.row_id: cause for item, cause in causes if cause}
