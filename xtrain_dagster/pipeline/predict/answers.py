"""A chunk of rows to their answers. The same chunk always makes the same calls to the engine."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from xtrain_dagster.core.stage import Silence
from xtrain_dagster.inference.engine import UNENDED, Advance, Decoding, Tokens
from xtrain_dagster.pipeline.predict.inputs import InputRow
from xtrain_dagster.pipeline.predict.journal import Answer
from xtrain_dagster.pipeline.predict.questions import Question, Questions
from xtrain_dagster.pipeline.release_engine import ReleaseEngine
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.stages.data.values import BadRowError

if TYPE_CHECKING:
    from xtrain_dagster.stages.evaluate.subject import Subject

ANSWER_TOKENS = 1024
"""For a release whose recipe sets no `eval.max_new_tokens`."""
CONFIDENCE_DIGITS = 6


class Answerer:
    def __init__(
        self, model: ReleasedModel, opened: ReleaseEngine, questions: Questions, cap: int | None
    ) -> None:
        self.model, self.questions = model, questions
        self.engine, self.context = opened
        self.cap, labels = cap or model.answering.max_new_tokens, model.answering.labels
        # A written answer needs one token and its stop token.
        self.longest = self.context - (model.label_tree.depth if labels else 2)

    def answer(self, rows: Sequence[InputRow], advance: Advance) -> list[Answer]:
        """`advance` hears of the distinct prompts as they are answered."""
        prepared = [*map(self._prepare, rows)]
        asked = dict(each for each in prepared if not isinstance(each, Answer))
        ask = self._label if self.model.answering.labels else self._write
        found = ask(asked, advance)
        return [
            each
            if isinstance(each, Answer)
            else found[each[0]]._replace(is_untransformed=each[1].is_untransformed)
            for each in prepared
        ]

    def _prepare(self, row: InputRow) -> tuple[Tokens, Question] | Answer:
        try:
            question = self.questions.of(row.record)
            prompt = self.model.prompt(question.messages, question.tools)
        except BadRowError as error:
            return Answer(error=str(error))
        if len(prompt) > self.longest:
            room = f"the model has room for {self.longest:,}"
            return Answer(error=f"it is too long: {len(prompt):,} tokens, and {room}")
        return prompt, question

    def _label(self, asked: dict[Tokens, Question], advance: Advance) -> dict[Tokens, Answer]:
        labelled = self.model.label(self.engine, [*asked], advance=advance)
        return {
            prompt: Answer(each.chosen.label, round(each.confidence, CONFIDENCE_DIGITS))
            for prompt, each in zip(asked, labelled, strict=True)
        }

    def _write(self, asked: dict[Tokens, Question], advance: Advance) -> dict[Tokens, Answer]:
        """A long prompt gets less room for its answer, where the gate would cut the prompt."""
        from xtrain_dagster.stages.asking.reading import REASONING_TOKENS

        subject, found = self._subject, {}
        wanted = self.cap or ANSWER_TOKENS + (REASONING_TOKENS if subject.thinks else 0)
        alike: dict[tuple[int, bool], list[Tokens]] = defaultdict(list)
        for prompt, question in asked.items():
            cap = min(wanted, self.context * 3 // 4)
            while cap >= self.context - len(prompt):  # Halved, so that few batches are made.
                cap //= 2
            alike[cap, bool(question.tools)].append(prompt)
        for (cap, _), prompts in alike.items():
            subject.cap = cap
            decoding = Decoding(cap, must_end=True, schema=self.model.answering.answer_schema)
            tools = [asked[prompt].tools for prompt in prompts]
            texts = subject.answers(prompts, decoding, advance, tools)
            for prompt, text in zip(prompts, texts, strict=True):
                is_cut = text.startswith(UNENDED)
                error = f"its answer was cut off after {cap:,} tokens" if is_cut else None
                found[prompt] = Answer(text.removeprefix(UNENDED), error=error)
        return found

    @cached_property
    def _subject(self) -> "Subject":
        from xtrain_dagster.stages.evaluate.subject import Subject  # It loads lm-eval.

        tokenizer, settings = self.model.tokenizer, self.model.settings
        return Subject(
            self.engine, tokenizer, settings, context=self.context, chat=True, reporter=Silence()
        )
