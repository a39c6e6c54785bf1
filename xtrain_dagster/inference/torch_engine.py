"""Scoring with transformers: on a prefix tree where that is exact, and else in padded batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from xtrain_dagster.inference.engine import (
    Advance,
    Choice,
    Decoding,
    Likelihood,
    Passage,
    Tokens,
)
from xtrain_dagster.inference.padded_engine import PaddedEngine
from xtrain_dagster.inference.tree import scoring
from xtrain_dagster.inference.tree.answers import Answers, is_plain_greedy
from xtrain_dagster.inference.tree.forward import own_attention
from xtrain_dagster.inference.tree.sizes import Sizes, sizes_for
from xtrain_dagster.inference.tree.support import is_served, trial_failure

Result = TypeVar("Result")


class TorchEngine:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        # cuDNN plans anew for each shape, for up to a second, and few calls have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.padded = PaddedEngine(model, tokenizer)
        self.sizes: Sizes | None = None
        """None for a model that is scored in padded batches."""
        self.failure: str | None = None
        """Why it is, if a tree should have served it."""
        if is_served(model):
            self.failure = trial_failure(model)
            self.sizes = None if self.failure else sizes_for(model)

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        config = self.model.generation_config
        if self.sizes is None or not is_plain_greedy(config, decoding):
            return self.padded.generate(prompts, decoding, advance)
        held = None if decoding.schema is None else self.padded.masks.start(decoding.schema)

        def work(asked: list[int], sizes: Sizes) -> Iterator[dict[int, str]]:
            answers = Answers([prompts[n] for n in asked], decoding, config, self.tokenizer, held)
            return scoring.greedy_answers(self.model, answers, sizes)

        found = self._on_tree(sorted(range(len(prompts)), key=prompts.__getitem__), work, advance)
        return [found[n] for n in range(len(prompts))]

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        if self.sizes is None:
            return self.padded.likelihoods(passages, advance)

        def work(asked: list[int], sizes: Sizes) -> Iterator[dict[int, Likelihood]]:
            return scoring.likelihoods(self.model, [passages[n] for n in asked], sizes)

        found = self._on_tree([n for n, each in enumerate(passages) if each.targets], work, advance)
        return [
            found[n] if each.targets else Likelihood(0, True) for n, each in enumerate(passages)
        ]

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        if self.sizes is None:
            return self.padded.choose(choices)

        def work(asked: list[int], sizes: Sizes) -> Iterator[dict[int, list[float]]]:
            return scoring.chances(self.model, [choices[n] for n in asked], sizes)

        order = sorted(range(len(choices)), key=choices.__getitem__)
        found = self._on_tree(order, work, lambda _: None)
        return [found[n] for n in range(len(choices))]

    @torch.inference_mode()
    def _on_tree(
        self,
        requests: list[int],
        work: Callable[[list[int], Sizes], Iterator[dict[int, Result]]],
        advance: Advance,
    ) -> dict[int, Result]:
        """When memory runs out, those that are left are asked again, half as many at once."""
        assert self.sizes is not None
        results: dict[int, Result] = {}
        with own_attention(self.model):
            while asked := [n for n in requests if n not in results]:
                try:
                    for more in filter(None, work(asked, self.sizes)):
                        results |= {asked[n]: result for n, result in more.items()}
                        advance(len(more))
                except torch.OutOfMemoryError:
                    if self.sizes.one_pass == 1:
                        raise
                    self.sizes = self.sizes.halved()
        return results
