"""A model under test, as lm-eval sees it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from threading import Lock
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import PreTrainedTokenizerBase

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import UNENDED, Advance, Decoding, Engine, Passage, Tokens
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.asking.json_answers import generate_json
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.asking.reading import REASONING_TOKENS, ReplyReader
from xtrain_dagster.stages.data.eval_sets.answers import THINK, THINK_END, final_answer
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.tokens.template import Tools
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.stages.evaluate.replies import KeptEngine


class Subject(TemplateLM):
    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        model: Model,
        *,
        context: int,
        chat: bool,
        reporter: Reporter,
    ) -> None:
        super().__init__()
        self.engine, self.tokenizer, self.encoder = engine, tokenizer, Encoder(tokenizer, model)
        self.context, self.chat, self.reader = context, chat, ReplyReader(self.encoder.writer)
        self.cap: int | None = None
        """The most tokens of an answer, in place of a task's own limit."""
        self.room = 0
        """Without a cap, the least that a task's own limit is raised to."""
        self.reporter, self.note = reporter, ""
        self.for_likelihood = False
        """Set for multiple choice, where a model that is about to think scores at chance."""
        self.cut_prompts = 0
        # lm-eval encodes a question again for each of its choices.
        self._encode = lru_cache(maxsize=2)(tokenizer.encode)

    @property
    def thinks(self) -> bool:
        return self.reader.thinks_after(self.encoder.generation_prompt)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        first = self.tokenizer.bos_token_id
        return self.eot_token_id if first is None else first

    @property
    def tokenizer_name(self) -> str:
        return "xtrain"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        # A chat template writes its own BOS, if the model wants one.
        special = not self.chat if add_special_tokens is None else add_special_tokens
        return list(self._encode(string, add_special_tokens=special))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[dict[str, str]]) -> str:
            return self.encoder.template.render(
                messages,
                (),
                add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **({"enable_thinking": False} if self.for_likelihood else {}),
            )

        try:
            text = render(chat_history)
        except BadRowError:  # A template may refuse a system turn here; lm-eval drops it too.
            text = render([turn for turn in chat_history if turn["role"] != "system"])
        if self.for_likelihood and text.rstrip().endswith(THINK):
            text += f"\n{THINK_END}\n\n"
        elif self.for_likelihood and add_generation_prompt:
            text += self.encoder.writer.thinking.lead
        return text

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = defaultdict(list)
        for n, request in enumerate(requests):
            alike[repr(request.args[1])].append(n)
        answers, advance = [""] * len(requests), self.progress(len(requests))
        for group in alike.values():
            prompts = [tuple(self.tok_encode(requests[n].args[0])) for n in group]
            texts = self.answers(prompts, _decoding(requests[group[0]].args[1]), advance)
            for n, text in zip(group, texts, strict=True):
                answers[n] = text
        return answers

    def answers(
        self,
        prompts: list[Tokens],
        asked: Decoding,
        advance: Advance,
        tools: Sequence[Tools] = (),
        *,
        expects_calls: bool = False,
    ) -> Iterator[str]:
        """Without the reasoning, for which there are tokens beyond those `asked` for."""
        reader = self.reader
        if expects_calls or any(tools):
            reader = reader.of_calls or reader
        own_cap = asked.max_new_tokens + (REASONING_TOKENS if self.thinks else 0)
        cap = min(self.cap or max(own_cap, self.room), self.context * 3 // 4)
        if asked.must_end:
            cap += 1  # The stop token is no part of the answer.
        # Reasoning often holds a task's stop strings, so only the answer after it is cut.
        decoding = replace(
            asked,
            max_new_tokens=cap,
            until=() if self.thinks else asked.until,
            keeps_special=reader.template is not None,
        )
        texts = generate_json(self.generate, self.encoder.writer, prompts, decoding, advance)
        for prompt, text, offered in zip(prompts, texts, tools or repeat(()), strict=False):
            said = text.removeprefix(UNENDED) if asked.must_end else text
            answer = final_answer(reader.read(said, prompt, offered), asked.until)
            yield decoding.answer(answer, ended=said == text)

    def probe(
        self, prompts: list[Tokens], max_new_tokens: int, schema: Mapping[str, Any] | None = None
    ) -> list[str]:
        """The texts, with what reasoning and calls they hold, to compare a server's with."""
        # Without its special tokens, gpt-oss's text would have the names of its channels in it.
        is_read = THINK not in self.encoder.writer.thinking.opening
        decoding = Decoding(max_new_tokens, keeps_special=is_read, schema=schema)
        texts = generate_json(self.generate, self.encoder.writer, prompts, decoding, lambda _: None)
        return [*map(self.reader.read, texts, prompts)] if is_read else texts

    def generate(self, prompts: list[Tokens], decoding: Decoding, advance: Advance) -> list[str]:
        prompts = self._fitted(prompts, decoding.max_new_tokens)
        return self.engine.generate(prompts, decoding, advance)

    def labels(self, prompts: list[Tokens], answering: Answering) -> list[tuple[str, float]]:
        """Each with its probability among the labels."""
        assert isinstance(self.engine, KeptEngine), "only the gate asks for labels here"
        tree = label_tree(self.encoder, answering.labels, answering.spellings)
        prompts = self._fitted(prompts, tree.depth)
        return self.engine.labels(prompts, tree, self.progress(len(prompts)))

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = True
    ) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> Iterator[Passage]:
            tokens = self.tok_encode(text, add_special_tokens=True)
            for pair in get_rolling_token_windows(tokens, self.prefix_token_id, self.context, 1):
                yield self._passage(*make_disjoint_window(pair))

        return self.summed([list(windows(request.args[0])) for request in requests])

    def summed(self, documents: Sequence[Sequence[Passage]]) -> list[float]:
        """Each document's log-probability."""
        passages = [passage for document in documents for passage in document]
        results = iter(self.engine.likelihoods(passages, self.progress(len(passages))))
        return [sum(next(results).log_probability for _ in document) for document in documents]

    def progress(self, total: int) -> Advance:
        done, lock = 0, Lock()

        def advance(more: int) -> None:
            nonlocal done
            with lock:  # Each card has a thread.
                done += more
                self.reporter.progress(done, total, self.note)

        advance(0)
        return advance

    def _loglikelihood_tokens(
        self, requests: list[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        passages = [self._passage(context, ending) for _, context, ending in requests]
        return list(self.engine.likelihoods(passages, self.progress(len(passages))))

    def _fitted(self, prompts: list[Tokens], answer_tokens: int) -> list[Tokens]:
        room = self.context - answer_tokens
        self.cut_prompts += sum(len(prompt) > room for prompt in prompts)
        return [prompt[-room:] for prompt in prompts]

    def _passage(self, context: list[int], ending: list[int]) -> Passage:
        tokens = (*context, *ending)[-(self.context + 1) :]
        if len(tokens) < len(context) + len(ending):
            self.cut_prompts += 1
        return Passage(tokens, range(max(1, len(tokens) - len(ending)), len(tokens)))


def _decoding(settings: Mapping[str, Any]) -> Decoding:
    """From the generation settings of an lm-eval task."""
    options = dict(normalize_gen_kwargs(settings))
    until = tuple(stop for stop in options.pop("until") if stop)
    most = options.pop("max_gen_toks")
    if not options["do_sample"]:
        options = {k: v for k, v in options.items() if k not in ("do_sample", "temperature")}
    return Decoding(most, until, options)
