"""Choosing each answer's next token greedily, and seeing where it ends."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

from xtrain_dagster.inference.engine import Decoding, NotANumberError, Tokens
from xtrain_dagster.inference.schemas.masks import HeldAnswer

GUESSES = {12: 12, 6: 5, 3: 3, 1: 1}
"""For a repetition of so many tokens, how many more are guessed."""
SERVED_SETTINGS = {
    "eos_token_id",
    "repetition_penalty",
    # Scoring overrides these, or greedy decoding does not read them.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("max_length", "max_new_tokens", "bos_token_id", "pad_token_id", "use_cache"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def is_plain_greedy(config: GenerationConfig, decoding: Decoding) -> bool:
    """Whether `Answers` chooses the tokens that transformers would."""
    return not decoding.sampling and config.to_diff_dict().keys() <= SERVED_SETTINGS


class Answers:
    def __init__(
        self,
        prompts: Sequence[Tokens],
        decoding: Decoding,
        config: GenerationConfig,
        tokenizer: PreTrainedTokenizerBase,
        held: HeldAnswer | None = None,
    ) -> None:
        """`held` is the start of an answer, if `decoding` has a schema."""
        self._start, self._held = held, dict[int, HeldAnswer]()
        self.prompts, self.decoding, self.tokenizer = prompts, decoding, tokenizer
        self.stop_tokens, self.penalty = set(config.eos_token_id), config.repetition_penalty
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self._spelt: dict[int, str] = {}
        # A token holds at least a byte. One more, since a decoder may strip a first token's space.
        self.tail = max((len(stop.encode()) + 1 for stop in decoding.until), default=0)

    def guess(self, row: int) -> list[int]:
        """What followed the last time that the prompt or the answer had the latest tokens."""
        room = self.decoding.max_new_tokens - len(self.tokens[row]) - 1
        if row not in self._spelt:
            self._spelt[row] = _spell(self.prompts[row])
        text = self._spelt[row] + _spell(self.tokens[row])
        for matched, count in GUESSES.items():
            if (at := text.rfind(text[-matched:], 0, -1)) >= 0:
                return [*map(ord, text[at + matched : at + matched + min(count, room)])]
        return []

    def extend(self, guesses: Mapping[int, list[int]], logits: Tensor) -> dict[int, str]:
        """Adds to each row, and gives the answers that end with that.

        For each row in turn, `logits` has those after its latest token and after each guessed one.
        The latter count only as far as the guess is just what the model chooses.
        """
        if self.penalty not in (None, 1):
            self._penalise(guesses, logits)
        best, choices = logits.max(-1)
        if best.isnan().any():
            raise NotANumberError
        ended, likeliest, first = {}, choices.tolist(), 0
        for row, guess in guesses.items():
            for at, guessed in enumerate([*guess, None], first):
                token = self._allowed(row, likeliest[at], logits[at])
                if (answer := self._add(row, token)) is not None:
                    ended[row] = answer
                    self._spelt.pop(row, None)
                    self._held.pop(row, None)
                if answer is not None or token != guessed:
                    break
            first += 1 + len(guess)
        return ended

    def _allowed(self, row: int, likeliest: int, logits: Tensor) -> int:
        """The likeliest token that the schema lets follow."""
        if self._start is None:
            return likeliest
        if row not in self._held:
            self._held[row] = self._start.copy()
        held, token = self._held[row], likeliest
        if not held.allows(token):
            held.mask(logits)
            token = int(logits.argmax())
        held.add(token)
        return token

    def _penalise(self, guesses: Mapping[int, list[int]], logits: Tensor) -> None:
        penalise = RepetitionPenaltyLogitsProcessor(float(self.penalty))
        ways = [(row, guess[:n]) for row, guess in guesses.items() for n in range(1 + len(guess))]
        for n, (row, guessed) in enumerate(ways):
            seen = [*self.prompts[row], *self.tokens[row], *guessed]
            logits[n] = penalise(torch.tensor([seen], device=logits.device), logits[n : n + 1])[0]

    def _add(self, row: int, token: int) -> str | None:
        """The answer, if it ends here."""
        tokens, stops = self.tokens[row], token in self.stop_tokens
        if not stops:
            tokens.append(token)
        if stops or len(tokens) == self.decoding.max_new_tokens or self._says_stop(tokens):
            return self.decoding.answer(self._text(tokens), ended=stops)
        return None

    def _says_stop(self, tokens: list[int]) -> bool:
        """The whole text is decoded only to confirm what its end shows."""
        if not self.decoding.until:
            return False
        texts = map(self._text, (tokens[-self.tail :], tokens))
        return all(any(stop in text for stop in self.decoding.until) for text in texts)

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not self.decoding.keeps_special)


def _spell(tokens: Sequence[int]) -> str:
    """A character for each token, since text is quick to search."""
    return "".join(map(chr, tokens))
