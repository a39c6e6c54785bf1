"""A release that takes requests: each is read as its gate would have put it, and then answered."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import aiohttp

from xtrain_dagster.apps.serving.errors import RequestError, server_failure
from xtrain_dagster.apps.serving.llama_exchange import ModelText
from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.apps.serving.parameters import LLAMA, RESPONSES, SGLANG
from xtrain_dagster.apps.serving.prompts import room_after, with_prompts
from xtrain_dagster.apps.serving.redacting import redacted, redacted_error
from xtrain_dagster.apps.serving.relay import relayed
from xtrain_dagster.apps.serving.request import NAMES_IN_RESPONSES, ClientReader, ModelRequest
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.inference.engine import NotANumberError
from xtrain_dagster.inference.process import Json
from xtrain_dagster.personal_data.redactor import Redactor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from xtrain_dagster.pipeline.released_model import ReleasedModel

LABELS_AT_ONCE = 256
"""Each waits for the model's server in a thread. Threads are made only as they are needed."""
NEED_TOKENS = (LLAMA, SGLANG)
"""The first is sent tokens, and the second refuses a limit that is past the room left."""
_WAITING = ThreadPoolExecutor(LABELS_AT_ONCE, thread_name_prefix="label")


class ServedModel:
    def __init__(self, server: ModelServer, *, charges: bool = False) -> None:
        """It may load a tokenizer and a names model, so make it in a thread."""
        self.server, self.release = server, server.release
        self._reader = ClientReader(self.release, server.engine)
        redaction = self.release.answering.redaction
        self.redactor = Redactor(redaction) if redaction else None
        if self.redactor:
            self.redactor.load()
        self.model = self.labels = None
        self._text: ModelText | None = None
        self._reads_reasoning = self.release.bundle.serve.reasoning_parser != "none"
        self._reasons = self._reads_reasoning
        self.context = self.release.bundle.serve.max_model_len
        if charges or self.release.answering.labels or server.engine in NEED_TOKENS:
            from xtrain_dagster.apps.serving.label_answers import LabelAnswers
            from xtrain_dagster.apps.serving.reply_padding import reply_padding
            from xtrain_dagster.inference.token_bytes import TokenBytes

            self.model = self._prompted
            self.labels = LabelAnswers(self.model) if self.release.answering.labels else None
            encoder = self.model.encoder
            self._reasons &= not encoder.writer.thinking.is_off(encoder.generation_prompt)
            if server.engine == LLAMA and not self.labels:
                bytes_of = TokenBytes(self.model.tokenizer)
                padding = "" if self._reasons else reply_padding(self.model, bytes_of)
                self._text = ModelText(padding, bytes_of)

    def read(self, route: str, sent: Json) -> ModelRequest:
        """Raises RequestError. It tokenizes, so call it from a thread."""
        try:
            request = self._reader.read(route, sent)
            if self.redactor:
                request = redacted(request, self.redactor, self.tokenizer, self.context)
            return self._fitted(request)
        except RequestError as error:
            if route == RESPONSES and error.param and error.code != "unknown_parameter":
                error.param = NAMES_IN_RESPONSES.get(error.param, error.param)
            if self.redactor:
                raise redacted_error(error, self.redactor) from None
            raise

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """It may have to be loaded, so call it from a thread."""
        return self._prompted.tokenizer

    @cached_property
    def _prompted(self) -> "ReleasedModel":
        from xtrain_dagster.pipeline.released_model import ReleasedModel  # It loads transformers.

        return ReleasedModel(self.release)

    async def answer(self, request: ModelRequest) -> AsyncGenerator[Json]:
        """One part with choices and usage, or a stream's parts. Raises RequestError."""
        if self.labels is None:
            plain = self._is_plain(request)
            async for part in relayed(request, self.server, as_tokens=plain, text=self._text):
                yield part
            return
        loop, chooser = asyncio.get_running_loop(), self.server.chooser
        assert chooser is not None, "every engine has one"
        try:
            parts = await loop.run_in_executor(_WAITING, self.labels.parts, request, chooser)
        except NotANumberError:
            raise server_failure("the model's output is not a number.") from None
        except (XtrainError, aiohttp.ClientError):  # Their messages name local files.
            raise server_failure("its log says why.") from None
        for part in parts:
            yield part

    def _fitted(self, request: ModelRequest) -> ModelRequest:
        if self.model is None or not (request := with_prompts(request, self.model)).prompts:
            return request
        if self.labels:
            self.labels.check(request)
            room_after(request, self.context, self.labels.longest)
            return request.limited(self.labels.longest)
        room = room_after(request, self.context)
        # Another engine may render a chat in a few more tokens, and knows its own room.
        if request.is_chat and self.server.engine != LLAMA and "max_tokens" not in request.body:
            return request
        return request.limited(room)

    def _is_plain(self, request: ModelRequest) -> bool:
        """Whether the answer has no reasoning or calls, which only an engine's chat route reads."""
        may_turn_it_on = self._reads_reasoning and "chat_template_kwargs" in request.body
        has_more = self._reasons or may_turn_it_on or "tools" in request.body
        return not request.is_chat or not has_more
