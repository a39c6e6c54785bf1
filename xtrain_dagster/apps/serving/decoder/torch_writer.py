"""A torch model's answer as text, with its tokens' log-probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from xtrain_dagster.apps.serving.decoder.answer import AnswerStream
from xtrain_dagster.apps.serving.decoder.sampling import Sampling, write_tokens
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.pieces import Ending, Logprob
from xtrain_dagster.inference.torch_engine import TorchEngine

CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class Logprobs:
    top: int
    bytes_of: Callable[[int], bytes]

    def of(self, token: int, logits: Tensor) -> Logprob:
        """Among the tokens that are allowed, and whatever the temperature."""
        chances = logits.log_softmax(-1)
        values, tokens = (each.tolist() for each in chances.topk(self.top))
        top = [(self.bytes_of(t), v) for t, v in zip(tokens, values, strict=True) if v > -torch.inf]
        return Logprob(self.bytes_of(token), chances[token].item(), (*top,))


@dataclass(frozen=True)
class TorchWriter:
    engine: TorchEngine
    sampling: Sampling = field(default_factory=Sampling)
    logprobs: Logprobs | None = None
    media: Mapping[str, Any] = field(default_factory=dict)
    """What else a processor made of the turns."""
    continues: bool = False
    """Whether the answer goes on with the prompt's text, and so keeps a space at its start."""

    def write(
        self, answer: AnswerStream, is_abandoned: Callable[[], bool] = lambda: False
    ) -> Ending:
        model, tokenizer = self.engine.model, self.engine.tokenizer.backend_tokenizer
        stop_tokens, question = model.generation_config.eos_token_id, answer.question
        skips = not answer.decoding.keeps_special
        before = question.prompt[-CONTEXT_TOKENS:] if self.continues else ()
        text = DecodeStream([*before], skip_special_tokens=skips)
        written, unread, logprobs = list[int](), list[int](), list[Logprob]()

        def take(token: int, logits: Tensor) -> bool:
            written.append(token)
            if token in stop_tokens:
                return False
            unread.append(token)
            if self.logprobs:
                logprobs.append(self.logprobs.of(token, logits))
            if new := text.step(tokenizer, token):
                answer.add(new, (*logprobs,))
                unread.clear()
                logprobs.clear()
            return not (answer.has_stop_string or is_abandoned())

        mask = None
        if question.schema is not None:
            mask = self.engine.padded.masks.processor(question.schema, question.reasoning)
        inputs = self._inputs(question.prompt)
        write_tokens(model, inputs, self.sampling, question.max_tokens, mask, take)
        if broken_off := tokenizer.decode(unread, skip_special_tokens=skips):
            answer.add(broken_off, (*logprobs,))  # The first bytes of a character.
        has_ended = written[-1] in stop_tokens
        answer.finish(tokenizer.id_to_token(written[-1]) if has_ended else "")
        return Ending(not (has_ended or answer.has_stop_string), len(question.prompt), len(written))

    def _inputs(self, prompt: Tokens) -> dict[str, Any]:
        ids, device = torch.tensor([prompt]), self.engine.model.device
        inputs = {**self.media, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
