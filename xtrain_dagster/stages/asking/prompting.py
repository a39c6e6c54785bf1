"""A model's prompts and labels as tokens."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.tokens.template import Tools


class PromptedModel:
    def __init__(
        self,
        weights: Weights,
        answering: Answering,
        template_variables: Mapping[str, JsonValue],
        home: Home | None = None,
    ) -> None:
        self.answering = answering
        self.redactor = Redactor(answering.redaction, home) if answering.redaction else None
        self.settings = Model(name=weights.name, chat_template_kwargs={**template_variables})
        self.tokenizer = load_tokenizer(weights, self.settings)
        self.encoder = Encoder(self.tokenizer, self.settings)

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """Redacted as its rows were, and with its system prompt, unless it has one.

        Raises `values.BadRowError`.
        """
        system = self.answering.system_prompt
        if system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        if self.redactor:
            messages, tools, _ = self.redactor.chat(messages, tools)
        return (*self.encoder.prompt(messages, tools),)
