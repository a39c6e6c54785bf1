"""A release that is asked as its gate asked it: for `chat`, `serve` and `predict` alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from xtrain_dagster.inference.engine import Advance, Chooser, Tokens
from xtrain_dagster.inference.labels import ChosenLabel, LabelTree, Pick, choose_labels, likeliest
from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.asking.prompting import PromptedModel


class Labelled(NamedTuple):
    chosen: ChosenLabel
    confidence: float


class ReleasedModel(PromptedModel):
    def __init__(self, release: Released) -> None:
        super().__init__(release.weights, release.answering, release.bundle.chat_template_kwargs)
        self.release = release

    def label(
        self,
        engine: Chooser,
        prompts: Sequence[Tokens],
        pick: Pick = likeliest,
        advance: Advance = lambda _: None,
    ) -> list[Labelled]:
        chosen = choose_labels(engine, prompts, self.label_tree, advance, pick)
        return [
            Labelled(each, self.release.calibration.confidence(each.probability)) for each in chosen
        ]

    @cached_property
    def label_tree(self) -> LabelTree:
        return label_tree(self.encoder, self.answering.labels, self.answering.spellings)
