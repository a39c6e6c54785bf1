"""A conversation with a release, which is asked as its gate asked it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import transformers

from xtrain_dagster.apps.serving.decoder.answer import AnswerStream, Question
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError, UsageError, cause_of
from xtrain_dagster.inference.engine import NotANumberError, Tokens
from xtrain_dagster.inference.llama_engine import LlamaEngine
from xtrain_dagster.inference.openai_messages import BadRequestError, scored_messages
from xtrain_dagster.inference.pieces import Piece
from xtrain_dagster.pipeline.release_engine import ReleaseEngine, release_engine
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.asking.json_answers import generate_json
from xtrain_dagster.stages.asking.reading import ReplyReader
from xtrain_dagster.stages.data.eval_sets.answers import THINK, THINK_END, UNREADABLE, read_json
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.values import BadRowError

DEFAULT_TOKENS, DEFAULT_JSON_TOKENS = 256, 4096

Show = Callable[[str], None]


class ChatReply(NamedTuple):
    answer: str
    reasoning: str | None = None
    confidence: float | None = None
    """Of a label."""


class Chat:
    def __init__(self, model: ReleasedModel, opened: ReleaseEngine, system: str | None) -> None:
        """`system` is None for the release's own prompt, and empty for none."""
        self.model, self.engine, self.context = model, opened.engine, opened.context
        self.reader = ReplyReader(model.encoder.writer)
        if model.redactor:
            model.redactor.load()
        system = model.answering.system_prompt if system is None else system
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def reply(
        self, turn: str, max_new_tokens: int | None = None, show: Show = lambda _: None
    ) -> ChatReply:
        """The greedy answer, which is shown as it is written."""
        answering, asked = self.model.answering, {"role": "user", "content": turn}
        prompt = self._prompt([*self.messages, asked])
        try:
            if answering.labels:
                (labelled,) = self.model.label(self.engine, [prompt])
                show(labelled.chosen.label)
                return ChatReply(labelled.chosen.label, confidence=labelled.confidence)
            most = min(max_new_tokens or self._usual_tokens(), self.context - len(prompt))
            reply = self._written(prompt, most, show)
        except NotANumberError:
            raise StageError("The model's output is not a number. Train it again.") from None
        # A label or a schema is for one text at a time, and earlier turns would only skew it.
        if answering.answer_schema is None:
            reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            self.messages += [asked, {"role": "assistant", "content": reply.answer, **reasoning}]
        elif read_json(reply.answer) is UNREADABLE:
            raise StageError(f"The JSON did not end within {most} tokens. Raise --max-new-tokens.")
        return reply

    def _prompt(self, messages: list[Message]) -> Tokens:
        if self.model.redactor:
            messages = self.model.redactor.turns(messages)
        try:
            prompt = self.model.encoder.prompt(scored_messages(messages))
        except (BadRequestError, BadRowError) as error:
            raise UsageError(f"This message cannot be asked: {cause_of(error)}.") from None
        if len(prompt) >= self.context:
            raise UsageError(
                f"The conversation has {len(prompt)} tokens, and the model reads {self.context} "
                "with its answer. Start a new one, or send a shorter message."
            )
        return (*prompt,)

    def _usual_tokens(self) -> int:
        answering = self.model.answering
        if answering.max_new_tokens:
            return answering.max_new_tokens + 1
        return DEFAULT_TOKENS if answering.answer_schema is None else DEFAULT_JSON_TOKENS

    def _written(self, prompt: Tokens, most: int, show: Show) -> ChatReply:
        """Reasoning is shown first, in `<think>` tags, unless only JSON is to be shown."""
        schema, pieces = self.model.answering.answer_schema, list[Piece]()
        is_free = schema is None

        def give(piece: Piece) -> None:
            was_thinking = bool(pieces) and pieces[-1].kind == "reasoning"
            if is_free and was_thinking != (piece.kind == "reasoning"):
                show(f"{THINK_END}\n" if was_thinking else THINK)
            if piece.kind == "call":
                call = f'{{"name": "{piece.function}", "arguments": {piece.text}}}'
                piece = Piece("content", f"<tool_call>{call}</tool_call>")
            if is_free or piece.kind == "content":
                show(piece.text)
            pieces.append(piece)

        self._write(AnswerStream(Question(prompt, most, self.reader, schema), give))
        answer, reasoning = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("content", "reasoning")
        )
        return ChatReply(answer, reasoning or None)

    def _write(self, answer: AnswerStream) -> None:
        engine, question = self.engine, answer.question
        if not isinstance(engine, LlamaEngine):
            # These take seconds to import, which a GGUF release is spared.
            from xtrain_dagster.apps.serving.decoder.torch_writer import TorchWriter
            from xtrain_dagster.inference.torch_engine import TorchEngine

            assert isinstance(engine, TorchEngine)
            TorchWriter(engine).write(answer)
            return
        prompt, decoding, writer = question.prompt, answer.decoding, self.reader.writer
        texts: Iterable[str]
        if question.schema is not None and question.reasoning:
            # llama-server would hold the reasoning to the schema too.
            texts = generate_json(engine.generate, writer, [prompt], decoding, lambda _: None)
        else:
            texts = engine.stream(prompt, decoding)
        for text in texts:
            answer.add(text)
        answer.finish()


@contextmanager
def open_chat(
    release: Released, device: Device, system: str | None, say: Callable[[str], None]
) -> Iterator[Chat]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, one = ReleasedModel(release), device.model_copy(update={"count": 1})
    with release_engine(model, one, say, uses_vllm=False) as opened:
        yield Chat(model, opened, system)
