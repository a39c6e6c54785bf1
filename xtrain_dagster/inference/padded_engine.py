"""Scoring in padded batches through `generate`, which serves any model and any decoding."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer

from xtrain_dagster.inference.engine import (
    Advance,
    Choice,
    Decoding,
    Likelihood,
    NotANumberError,
    Passage,
    Tokens,
    among,
)
from xtrain_dagster.inference.schemas.masks import SchemaMasks
from xtrain_dagster.inference.tree.prefixes import shared_length

GROUPING_TOKENS = 32
SMALLEST_GROUP = 4
# Logits are far wider than a layer's keys and values, so scored batches are smaller.
LOGITS_COST = 4


class PaddedEngine:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.batch_tokens = 65_536 if model.device.type == "cuda" else 8_192
        # Sharing puts the padding in mid-sequence, which a window or a recurrence would count.
        layers = DynamicCache(config=model.config).layers
        arguments = inspect.signature(model.forward).parameters
        self.selects_logits = "logits_to_keep" in arguments
        self.shares_prefix = {"cache", "position_ids"} <= arguments.keys() and all(
            type(layer) is DynamicLayer for layer in layers
        )

    @cached_property
    def masks(self) -> SchemaMasks:
        return SchemaMasks(self.tokenizer, self.model.generation_config.eos_token_id)

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        answers = [""] * len(prompts)

        def work(batch: list[int], shared: int, cache: DynamicCache | None) -> None:
            texts = self._generate([prompts[n] for n in batch], decoding, shared, cache)
            for n, text in zip(batch, texts, strict=True):
                answers[n] = text
            advance(len(batch))

        sharable = [len(prompt) - 1 for prompt in prompts]
        # These would take padding in mid-sequence for tokens of the prompt.
        settings = {**self.model.generation_config.to_diff_dict(), **decoding.sampling}
        if settings.get("repetition_penalty", 1) != 1 or settings.get("no_repeat_ngram_size"):
            sharable = [0] * len(prompts)
        self._in_batches(prompts, sharable, lambda length: length + decoding.max_new_tokens, work)
        return answers

    @torch.no_grad()
    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        # The last token is never an input, so one-token choices of a question share a pass.
        askers: dict[Tokens, list[int]] = defaultdict(list)
        for n, passage in enumerate(passages):
            if passage.targets:
                askers[passage.tokens[: passage.targets[-1]]].append(n)
        inputs = list(askers)
        results = [Likelihood(0.0, True)] * len(passages)

        def work(batch: list[int], shared: int, cache: DynamicCache | None) -> None:
            asked = [(row, n) for row, index in enumerate(batch) for n in askers[inputs[index]]]
            kept = sorted({target - 1 for _, n in asked for target in passages[n].targets})
            logits = self._logits([inputs[index] for index in batch], kept, shared, cache)
            column = {position: index for index, position in enumerate(kept)}
            for row, n in asked:
                tokens, targets = passages[n]
                own = logits[row, [column[target - 1] for target in targets]].float()
                wanted = torch.tensor([tokens[target] for target in targets], device=own.device)
                loss = torch.nn.functional.cross_entropy(own, wanted, reduction="sum")
                if loss.isnan():
                    raise NotANumberError
                results[n] = Likelihood(-loss.item(), bool((own.argmax(-1) == wanted).all()))
            advance(len(asked))

        sharable = [min(passages[n].targets[0] for n in askers[each]) - 1 for each in inputs]
        self._in_batches(inputs, sharable, lambda length: length * LOGITS_COST, work)
        return results

    @torch.no_grad()
    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        prompts, results = [each.prompt for each in choices], dict[int, list[float]]()

        def work(batch: list[int], shared: int, cache: DynamicCache | None) -> None:
            kept = sorted({len(prompts[n]) - 1 for n in batch})
            logits = self._logits([prompts[n] for n in batch], kept, shared, cache)
            for row, n in enumerate(batch):
                own = logits[row, kept.index(len(prompts[n]) - 1)]
                results[n] = among(own[[*choices[n].options]].tolist())

        sharable = [len(prompt) - 1 for prompt in prompts]
        self._in_batches(prompts, sharable, lambda length: length * LOGITS_COST, work)
        return [results[n] for n in range(len(choices))]

    def _in_batches(
        self,
        inputs: Sequence[Tokens],
        sharable: Sequence[int],
        cost: Callable[[int], int],
        work: Callable[[list[int], int, DynamicCache | None], None],
    ) -> None:
        for waiting in _groups(inputs):
            shared, prefix = 0, None
            if self.shares_prefix and len(waiting) > 1:
                common = _common_prefix([inputs[n][: sharable[n]] for n in waiting])
                if shared := len(common):
                    prefix = DynamicCache(config=self.model.config)
                    self._logits([common], [shared - 1], 0, prefix)
            while waiting:
                batch = waiting[: max(1, self.batch_tokens // cost(len(inputs[waiting[0]])))]
                try:
                    cache = copy.deepcopy(prefix)
                    if cache is not None:
                        cache.batch_repeat_interleave(len(batch))
                    work(batch, shared, cache)
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    self.batch_tokens //= 2
                else:
                    waiting = waiting[len(batch) :]

    def _logits(
        self, inputs: list[Tokens], positions: list[int], shared: int, cache: DynamicCache | None
    ) -> torch.Tensor:
        # Padding comes last, where a causal model cannot see it, so it needs no mask.
        width, pad = max(map(len, inputs)), self.tokenizer.pad_token_id
        ids = self._tensor([[*row[shared:], *[pad] * (width - len(row))] for row in inputs])
        kept = torch.tensor(positions) - shared  # On the CPU, it suits a head on any card.
        options = {"use_cache": False} if cache is None else {"cache": cache, "use_cache": True}
        if self.selects_logits:
            return self.model(ids, logits_to_keep=kept, **options).logits
        return self.model(ids, **options).logits[:, kept]

    def _generate(
        self, prompts: list[Tokens], decoding: Decoding, shared: int, cache: DynamicCache | None
    ) -> list[str]:
        width, pad = max(map(len, prompts)), self.tokenizer.pad_token_id
        ids = [[*row[:shared], *[pad] * (width - len(row)), *row[shared:]] for row in prompts]
        mask = [
            [1] * shared + [0] * (width - len(row)) + [1] * (len(row) - shared) for row in prompts
        ]
        stop_tokens = set(self.model.generation_config.eos_token_id)

        def texts(sequences: torch.Tensor) -> Iterator[str]:
            for row in sequences[:, width:].tolist():
                end = next((n for n, token in enumerate(row) if token in stop_tokens), None)
                yield self.tokenizer.decode(
                    row[:end], skip_special_tokens=not decoding.keeps_special
                )

        def has_ended(sequences: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return self._tensor(
                [any(s in text for s in decoding.until) for text in texts(sequences)]
            )

        held = [] if decoding.schema is None else [self.masks.processor(decoding.schema)]
        sequences = self.model.generate(
            input_ids=self._tensor(ids),
            attention_mask=self._tensor(mask),
            max_new_tokens=decoding.max_new_tokens,
            logits_processor=[_refuse_nan, *held],
            stopping_criteria=[has_ended] if decoding.until else [],
            pad_token_id=pad,
            use_cache=True,
            **({} if cache is None else {"cache": cache}),
            **{"do_sample": False, **decoding.sampling},
        )
        return [
            decoding.answer(text, ended=not stop_tokens.isdisjoint(row))
            for text, row in zip(texts(sequences), sequences[:, width:].tolist(), strict=True)
        ]

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self.model.device)


def _refuse_nan(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    if logits.isnan().any():
        raise NotANumberError
    return logits


def _common_prefix(inputs: list[Tokens]) -> Tokens:
    first = min(inputs)
    return first[: shared_length(first, max(inputs))]


def _groups(inputs: Sequence[Tokens]) -> Iterator[list[int]]:
    """Indices of inputs that begin alike, longest first, so that a batch holds little padding."""
    alike: dict[Tokens, list[int]] = defaultdict(list)
    for n, tokens in enumerate(inputs):
        alike[tokens[:GROUPING_TOKENS]].append(n)
    groups = [group for group in alike.values() if len(group) >= SMALLEST_GROUP]
    others = [n for group in alike.values() if len(group) < SMALLEST_GROUP for n in group]
    for group in [*groups, others]:
        yield sorted(group, key=lambda n: -len(inputs[n]))
