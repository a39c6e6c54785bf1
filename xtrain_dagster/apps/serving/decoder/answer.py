"""One answer, from the text that any engine writes to the pieces that a client gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xtrain_dagster.apps.serving.decoder.parsing import CALLS, PieceParser
from xtrain_dagster.apps.serving.decoder.stop_strings import StopStrings
from xtrain_dagster.inference.engine import Decoding, Tokens
from xtrain_dagster.inference.pieces import Logprob, Piece
from xtrain_dagster.inference.schemas.held import Schema
from xtrain_dagster.inference.schemas.masks import Reasoning
from xtrain_dagster.stages.asking.reading import PROMPT_TOKENS, ReplyReader
from xtrain_dagster.stages.data.tokens.responses import (
    ResponseTemplate,
    has_reasoning,
    response_template,
)
from xtrain_dagster.stages.data.tokens.template import Tools


@dataclass(frozen=True)
class Question:
    prompt: Tokens
    max_tokens: int
    """With the stop token."""
    reader: ReplyReader | None
    """None where the prompt is no chat, and so all of the answer is content."""
    schema: Schema | None = None
    tools: Tools = ()
    stop: Sequence[str] = ()

    @property
    def prompt_end(self) -> str:
        return self.reader.tokenizer.decode(self.prompt[-PROMPT_TOKENS:]) if self.reader else ""

    @property
    def reasoning(self) -> Reasoning | None:
        """If the model may reason before it answers."""
        if self.reader is None or not has_reasoning(self.reader.writer):
            return None
        thinking, end = self.reader.writer.thinking, self.prompt_end
        if thinking.is_off(end):
            return None
        return Reasoning(thinking.opening, thinking.closing, thinking.is_open(end), thinking.lead)


class AnswerStream:
    def __init__(self, question: Question, give: Callable[[Piece], None]) -> None:
        self.question, self._give, template = question, give, _template(question)
        self.decoding = Decoding(
            question.max_tokens, keeps_special=template is not None, schema=question.schema
        )
        self._parser = PieceParser(template, question.prompt_end, question.tools)
        self._stops = StopStrings(question.stop)

    @property
    def has_stop_string(self) -> bool:
        return self._stops.is_found

    def add(self, text: str, logprobs: tuple[Logprob, ...] = ()) -> None:
        for piece in self._stops.feed(self._parser.feed(text, logprobs)):
            self._give(piece)

    def finish(self, stop_token: str = "") -> None:
        for piece in self._stops.feed(self._parser.rest(stop_token)) + self._stops.rest():
            self._give(piece)


def _template(question: Question) -> ResponseTemplate | None:
    if (reader := question.reader) is None:
        return None
    template: ResponseTemplate | None = reader.template
    if question.tools and reader.of_calls:
        template = reader.of_calls.template
        # The gate reads Hermes's calls from the text itself, and so may have no field for them.
        if template is None or CALLS not in template["fields"]:
            template = response_template(reader.writer, reasons=reader.reasons)
    if template is None or question.schema is None:
        return template
    # A string of the JSON may spell a call, and must stay whole.
    fields = {name: field for name, field in template["fields"].items() if name != CALLS}
    return template | {"fields": fields}
