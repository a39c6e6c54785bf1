"""A release that is asked as its gate asked it: for `chat`, `serve` and `predict` alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from xtrain_dagster.inference.engine import Advance, Chooser, Tokens
from xtrain_dagster.inference.labels import ChosenLabel, LabelTree, Pick, choose_labels, likeliest
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.tokens.template import Tools


class Labelled(NamedTuple):
    chosen: ChosenLabel
    confidence: float


class ReleasedModel:
    def __init__(self, release: Released) -> None:
        self.release, self.answering = release, release.answering
        self.settings = Model(
            name=release.weights.name, chat_template_kwargs=release.bundle.chat_template_kwargs
        )
        self.tokenizer = load_tokenizer(release.weights, self.settings)
        self.encoder = Encoder(self.tokenizer, self.settings)

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """With the release's system prompt, unless it has one. Raises `values.BadRowError`."""
        system = self.answering.system_prompt
        if system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        return (*self.encoder.prompt(messages, tools),)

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
