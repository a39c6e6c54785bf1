"""Holding a torch model to a schema: at each step, llguidance says which tokens may follow."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from xtrain_dagster.base.errors import StageError, UsageError, cause_of
from xtrain_dagster.inference.schemas.held import schema_text

SCHEMAS_KEPT = 32


class Reasoning(NamedTuple):
    """How a chat template marks the reasoning that may come before an answer."""

    opening: str
    closing: str
    """With the white space that follows it."""
    is_open: bool
    """The prompt has begun it."""
    lead: str = ""
    """What begins an answer that has no reasoning before it, like gpt-oss's final channel."""


class SchemaMasks:
    """For one model. Its vocabulary is read on first use, and each schema is compiled once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Iterable[int]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, [*stop_tokens]
        self._compiled = lru_cache(SCHEMAS_KEPT)(self._compile)

    def start(self, schema: Mapping[str, Any]) -> "HeldAnswer":
        """`schema` is in the held form."""
        return HeldAnswer(
            self._compiled(schema_text(schema)).deep_copy(), self.vocabulary.vocab_size
        )

    def processor(
        self, schema: Mapping[str, Any], reasoning: Reasoning | None = None
    ) -> LogitsProcessor:
        """For one call of `generate`. With `reasoning`, the schema holds from where that ends."""
        return _SchemaProcessor(self.start(schema), self._tokenizer, self._stop_tokens, reasoning)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        try:
            return from_tokenizer(self._tokenizer, eos_token=self._stop_tokens)
        except ValueError as error:
            raise UsageError(
                f"This model's tokenizer cannot be held to a JSON schema: {cause_of(error)}."
            ) from None

    def _compile(self, text: str) -> LLMatcher:
        # As in llama.cpp, the model spells a key with the tokens that it likes.
        grammar = '%llguidance {"no_forcing": true}\nstart: %json ' + text
        return LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)


class HeldAnswer:
    """How far one answer has come in its schema."""

    def __init__(self, matcher: LLMatcher, tokens: int) -> None:
        """`tokens` counts the tokenizer's. A model may have more rows than that."""
        self._matcher, self._tokens = matcher, tokens

    def copy(self) -> "HeldAnswer":
        return HeldAnswer(self._matcher.deep_copy(), self._tokens)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allows(self, token: int) -> bool:
        """Far quicker than a mask, and a trained model's own choice is mostly allowed."""
        return token < self._tokens and self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: Tensor) -> None:
        """Rules out, in place, each token that may not follow. A NaN stays, to be found."""
        own = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise StageError(f"An answer could not be held to its JSON schema: {cause:.300}")
        bias = np.full(len(logits), -np.inf, np.float32)
        bias[: len(own)][own > 0] = 0
        logits += torch.from_numpy(bias).to(logits.device)


class _SchemaProcessor(LogitsProcessor):
    def __init__(
        self,
        start: HeldAnswer,
        tokenizer: PreTrainedTokenizerBase,
        stop_tokens: Sequence[int],
        reasoning: Reasoning | None,
    ) -> None:
        self._start, self._tokenizer, self._stop_tokens = start, tokenizer, stop_tokens
        self._reasoning, self._prompt_tokens = reasoning, 0
        self._held: dict[int, HeldAnswer] = {}
        self._ended: set[int] = set()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._prompt_tokens = self._prompt_tokens or input_ids.shape[1]
        scores = scores.clone()
        for row, latest in enumerate(input_ids[:, -1].tolist()):
            if row in self._held:
                # A row that a stop string has ended is padded with a token that was not allowed.
                if latest in self._stop_tokens or not self._held[row].allows(latest):
                    self._ended.add(row)
                else:
                    self._held[row].add(latest)
            elif self._goes_on_reasoning(input_ids[row, self._prompt_tokens :], scores[row]):
                continue
            else:
                self._held[row] = self._start.copy()
            if row not in self._ended:
                self._held[row].mask(scores[row])
        return scores

    def _goes_on_reasoning(self, said: Tensor, logits: Tensor) -> bool:
        """If so, it rules out the tokens that would leave the reasoning without an answer."""
        if self._reasoning is None:
            return False
        opening, closing, is_open, lead = self._reasoning
        text, likeliest = self._tokenizer.decode(said), int(logits.argmax())
        longer = self._tokenizer.decode([*said.tolist(), likeliest])
        if closing.strip() in text:
            _, mark, after = longer.partition(closing.strip())
            is_mark = closing.lstrip().startswith(mark + after)
        elif is_open or text.lstrip().startswith(opening.strip()):
            logits[[*self._stop_tokens]] = -torch.inf
            return True
        else:
            begun = longer.lstrip()
            is_opening = begun.startswith(opening.strip()[: len(begun)])
            is_mark = bool(begun) and (is_opening or lead.startswith(longer))
        # The marks are followed greedily, so that sampling cannot stray from them.
        if is_mark and longer != text:
            logits[torch.arange(len(logits)) != likeliest] = -torch.inf
        return is_mark and longer != text
