"""A teacher or a judge that xtrain runs on the leased device."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.engine import UNENDED, Decoding, Engine, NotANumberError, Tokens
from xtrain_dagster.inference.labels import LabelTree, choose_labels
from xtrain_dagster.inference.schemas.held import SchemaError, held_schema, schema_text
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.asking.engines import Loading, context_of, free_memory, open_engine
from xtrain_dagster.stages.asking.json_answers import generate_json, rounded_cap
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.prompting import PromptedModel
from xtrain_dagster.stages.asking.reading import REASONING_TOKENS, ReplyReader
from xtrain_dagster.stages.asking.request import Backend, Reply, Request
from xtrain_dagster.stages.data.eval_sets.answers import final_answer
from xtrain_dagster.stages.data.values import BadRowError

WRITTEN_AT_ONCE, LABELLED_AT_ONCE, ON_EACH_CARD = 32, 128, 512
"""A kill loses one batch, and each batch reads the examples once more."""


@dataclass(frozen=True)
class Batching:
    """What the requests of one batch have in common."""

    labels: tuple[str, ...] = ()
    schema: str | None = None
    has_tools: bool = False
    answer_tokens: int = 0
    cap: int = 0
    """With the reasoning and the stop token, as far as the context has room."""


@dataclass(frozen=True)
class Posed:
    position: int
    request: Request
    prompt: Tokens


class LocalBackend:
    def __init__(
        self, model: PinnedModel, chat: PromptedModel, engine: Engine, context: int, device: Device
    ) -> None:
        self.model, self.chat, self.engine = model, chat, engine
        self.context, self.device = context, device
        self.reader = ReplyReader(chat.encoder.writer)
        self.thinks = self.reader.thinks_after(chat.encoder.generation_prompt)
        self._trees: dict[tuple[str, ...], LabelTree] = {}

    def answer(self, requests: Sequence[Request], done: Callable[[int, Reply], None]) -> None:
        alike: dict[Batching, list[Posed]] = defaultdict(list)
        for position, request in enumerate(requests):
            try:
                prompt = self.chat.prompt(request.turns, request.tools)
            except BadRowError as error:
                done(position, Reply(failure="refused", cause=str(error)))
                continue
            if batching := self._batching(request, self.context - len(prompt)):
                alike[batching].append(Posed(position, request, prompt))
            else:
                cause = f"it has {len(prompt):,} tokens, and the model reads {self.context:,}"
                done(position, Reply(failure="too long", cause=f"{cause} with its answer"))
        for batching, group in alike.items():
            group.sort(key=lambda posed: posed.prompt)  # Neighbours share the most.
            size = self._batch_size(batching)
            for start in range(0, len(group), size):
                self._answer_batch(batching, group[start : start + size], done)

    def _batching(self, request: Request, room: int) -> Batching | None:
        """None if no answer fits in the room that the prompt leaves."""
        labels, schema = request.labels, request.schema
        if not labels and schema is None:
            labels, schema = self.chat.answering.labels, self.chat.answering.answer_schema
        if labels:
            return Batching(labels) if self._tree(labels).depth <= room else None
        if room < 2:
            return None
        limit = self.model.spec.max_tokens
        tokens = min(limit, request.max_tokens or limit)
        wanted = tokens + 1 + (REASONING_TOKENS if self.thinks else 0)
        return Batching(
            schema=None if schema is None else schema_text(schema),
            has_tools=bool(request.tools),
            answer_tokens=tokens,
            cap=wanted if wanted <= room else rounded_cap(room),
        )

    def _batch_size(self, batching: Batching) -> int:
        if self.device.torch_name == "cuda":
            return ON_EACH_CARD * self.device.count
        return LABELLED_AT_ONCE if batching.labels else WRITTEN_AT_ONCE

    def _answer_batch(
        self, batching: Batching, batch: list[Posed], done: Callable[[int, Reply], None]
    ) -> None:
        began = time.monotonic()
        replies = self._label(batching, batch) if batching.labels else self._write(batching, batch)
        seconds = (time.monotonic() - began) / len(batch)
        for posed, reply in zip(batch, replies, strict=True):
            done(posed.position, replace(reply, prompt_tokens=len(posed.prompt), seconds=seconds))

    def _tree(self, labels: tuple[str, ...]) -> LabelTree:
        if labels not in self._trees:
            spellings = self.chat.answering.spellings
            self._trees[labels] = label_tree(self.chat.encoder, labels, spellings)
        return self._trees[labels]

    def _label(self, batching: Batching, batch: list[Posed]) -> list[Reply]:
        prompts, tree = [posed.prompt for posed in batch], self._tree(batching.labels)
        chosen = choose_labels(self.engine, prompts, tree, lambda _: None)
        return [Reply(each.label, completion_tokens=len(each.tokens)) for each in chosen]

    def _write(self, batching: Batching, batch: list[Posed]) -> list[Reply]:
        reader = (self.reader.of_calls if batching.has_tools else None) or self.reader
        try:
            schema = held_schema(json.loads(batching.schema)) if batching.schema else None
        except SchemaError as error:
            raise UsageError(f"{self.model.field} cannot be held to the schema {error}.") from None
        decoding = Decoding(
            batching.cap, must_end=True, keeps_special=reader.template is not None, schema=schema
        )
        prompts = [posed.prompt for posed in batch]
        texts = generate_json(
            self.engine.generate, reader.writer, prompts, decoding, lambda _: None
        )
        replies = []
        for posed, text in zip(batch, texts, strict=True):
            if text.startswith(UNENDED):
                replies.append(Reply(failure="cut off", completion_tokens=batching.cap))
                continue
            answer = final_answer(reader.read(text, posed.prompt, posed.request.tools))
            tokens = self._count(text) + 1
            if self.thinks and self._count(answer) > batching.answer_tokens:
                replies.append(Reply(failure="cut off", completion_tokens=tokens))
            elif not answer.strip():
                replies.append(Reply(failure="empty", completion_tokens=tokens))
            else:
                replies.append(Reply(answer, completion_tokens=tokens))
        return replies

    def _count(self, text: str) -> int:
        return len(self.chat.tokenizer.encode(text, add_special_tokens=False))


@contextmanager
def open_local(model: PinnedModel, invocation: Invocation, reporter: Reporter) -> Iterator[Backend]:
    """Lease the device first. Meanwhile `xtrain gc` leaves a release's weights."""
    local, home = model.local, invocation.home
    assert local is not None, "an endpoint has another backend"
    with ExitStack() as stack:
        if local.release:
            recipe, number = local.release
            stack.callback(Registry.of(home, recipe).hold(number).release)
        loading = Loading(
            device=invocation.device,
            dtype=local.dtype,
            vllm=local.vllm,
            serve=local.serve,
            scratch=Path(tempfile.gettempdir()),
            log=home.logs / f"{model.field}-{invocation.file.name}.log",
            say=reporter.log,
        )
        reporter.log(f"Loading {local.name}, the {model.field.removeprefix('eval.')}.")
        chat = PromptedModel(local.weights, local.answering, local.template_variables, home)
        context = context_of(local.weights, loading)
        stack.callback(free_memory)
        try:
            engine = stack.enter_context(open_engine(local.weights, chat.tokenizer, loading))
            backend = LocalBackend(model, chat, engine, context, invocation.device)
            try:
                yield backend
            finally:  # The next model needs the memory, whoever still holds the backend.
                del backend.engine, engine
        except NotANumberError:
            raise StageError(
                f"{model.field}: the output of {local.name} is not a number. Name another model."
            ) from None
