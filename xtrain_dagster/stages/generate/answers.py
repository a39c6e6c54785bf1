"""`data.generate: answers`: the teacher answers the prompts that have no answer."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import tee
from typing import Any

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.stages.asking.label_sets import LabelSet, bare_label, label_hash
from xtrain_dagster.stages.asking.refusing import opens_as_refusal
from xtrain_dagster.stages.asking.request import Request, with_instruction
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.eval_sets.answers import CALL, plain_answer, read_calls
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message, Row, without_weights
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.wording import answer_text, fingerprint, normalise, prompt_text
from xtrain_dagster.stages.evaluate.build_answering import (
    found_labels,
    listed_labels,
    usual_spellings,
)
from xtrain_dagster.stages.generate.examples import Answered, as_turns
from xtrain_dagster.stages.generate.sameness import FEWEST_ALIKE, Sameness
from xtrain_dagster.stages.generate.stages import WritingPins
from xtrain_dagster.stages.generate.writer import Waiting, Written, why_failed

FOR_LABELS = "Reply with the one label that fits the user's message best, and nothing else. Labels:"
FOR_A_SCHEMA = "Reply with one JSON value that fits this JSON schema, and nothing else:"
FEWEST_OF_A_LABEL = 3
"""Under `labels: auto`, one that fewer rows have may be a slip."""


class AnswerWriting:
    def __init__(self, invocation: Invocation, pins: WritingPins, files: list[ReadFile]) -> None:
        recipe, local = invocation.recipe, pins.teacher.local
        self.notices: list[str] = []
        self.most_unwritten = recipe.data.max_invalid_fraction
        self.teacher_name = pins.teacher.name
        self.own = local.answering if local else Answering()
        """What a release is held to, and was scored with."""
        self.spellings: dict[str, str] = {}
        """Each label, and how people's rows write it."""
        self.schema = json.loads(pins.sources.answer_schema or "null")
        self.files = files
        self.label_set: LabelSet | None = None
        self.label_instruction = self.schema_instruction = self.variant = ""
        self.examples: tuple[Message, ...] = ()
        self.shown_prompts: set[int] = set()
        """Hashes of the examples' prompts."""
        if recipe.data.labels:
            self._hold_to_labels(invocation, Answered(files))
        elif self.schema is not None and self.schema != self.own.answer_schema:
            self.schema_instruction = f"{FOR_A_SCHEMA}\n{pins.described_schema}"

    def request(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], about: tuple[str, ...]
    ) -> Request:
        turns = without_weights(messages)
        return Request(
            messages=with_instruction(turns, self.schema_instruction),
            about=about,
            tools=tuple(tools),
            labels=tuple(self.spellings),
            schema=self.schema,
            examples=self.examples,
            variant=self.variant,
            label_set=self.label_set,
            instruction=self.label_instruction,
        )

    def requests(self, waiting: Iterable[Waiting]) -> Iterator[Request]:
        for each in waiting:
            yield self.request(each.row.messages, each.row.tools, (each.row.id,))

    def write(
        self, waiting: Iterable[Waiting], total: int, teacher: Respondent
    ) -> Iterator[Written]:
        to_ask, to_read = tee(waiting)
        replies = teacher.ask(self.requests(to_ask), total, "prompts")
        sameness, declining = Sameness(lambda answer: answer in self._peoples_answers), 0
        not_offered: Counter[str] = Counter()
        is_free_text = not self.spellings and self.schema is None
        for reply, each in zip(replies, to_read, strict=True):
            if reply.failure:
                yield Written(each.row.id, why_not=why_failed(reply))
                continue
            if sameness.add(each.row.id, reply) and is_free_text:
                self._refuse_sameness(sameness, teacher)
            declining += is_free_text and opens_as_refusal(reply.text)
            not_offered.update(reply.not_offered)
            yield self._written(each.row, reply.text.strip())
        if is_free_text:
            self._refuse_sameness(sameness, teacher)
        elif len(sameness.counts) == 1 and sameness.counts.total() >= FEWEST_ALIKE:
            self.notices.append(self._gave_alike(*sameness.counts.popitem()))
        if declining:
            self.notices.append(
                f"{declining:,} written answers begin by declining, and were kept since they go on "
                "to say more. List any that are refusals in data.exclude."
            )
        if not_offered:
            self.notices.append(
                f"{max(not_offered.values()):,} replies were stored before "
                f"{first_few([*map(repr, not_offered)])} became a label, and were not asked again, "
                f"since fewer than {FEWEST_OF_A_LABEL} rows have it. If it is mistyped, correct "
                "it. If not, answer more rows with it or list data.labels, and they are."
            )

    def _written(self, prompt: Row, text: str) -> Written:
        reply = turn("assistant", self.spellings.get(text, text))
        if prompt.tools and CALL in text:
            reply["content"] = text.partition(CALL)[0].strip()
            reply["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments in read_calls(text, prompt.tools) or ()
            ]
        return Written(prompt.id, Row("", "conversation", (*prompt.messages, reply), prompt.tools))

    @cached_property
    def _peoples_answers(self) -> set[str]:
        people = Answered(self.files)
        return {normalise(answer_text(row)) for row in people.rows(people.positions)}

    def _gave_alike(self, answer: str, count: int) -> str:
        return (
            f"{self.teacher_name} gave {count:,} prompts in a row the same answer, {answer[:80]!r}."
        )

    def _refuse_sameness(self, sameness: Sameness, teacher: Respondent) -> None:
        """Prompts may well share a label, and hardly a free text."""
        if not (streaks := sameness.doubted()):
            return
        texts = {text for streak in streaks for text in streak.texts}
        rows = [row for streak in streaks for row in streak.rows]
        teacher.reject(texts, rows, "it gave many prompts in a row the same text")
        raise StageError(
            f"teacher: {self._gave_alike(min(streaks[0].texts), len(streaks[0].rows))} Those "
            "replies now count as failed. Check that it is a chat model that works and that the "
            "prompts are in the right column, and ask them again with --force written_rows. If the "
            "answers are labels, set data.labels. If this one is right, first give it to one of "
            "those prompts yourself."
        )

    def _hold_to_labels(self, invocation: Invocation, people: Answered) -> None:
        recipe, answers = invocation.recipe, people.answers()
        usual, rows = usual_spellings(answers), Counter[str]()
        for text, times in answers.items():
            rows[plain_answer(text)] += times
        if isinstance(recipe.data.labels, tuple):
            self.label_set = LabelSet(listed_labels(recipe.data.labels))
        elif len(usual) < 2:
            raise UsageError(
                f"data.labels: auto takes the labels from the answered rows, and those have "
                f"{len(usual)}. List the labels, or answer a few rows of each."
            )
        else:
            found = found_labels([text.strip() for text in usual.values()], answers.total())
            self.label_set = self._without_slips({each: rows[plain_answer(each)] for each in found})
        labels = self.label_set.labels
        self.spellings = {label: usual.get(plain_answer(label), label) for label in labels}
        knows_them = self.label_set.is_covered_by({*map(label_hash, self.own.labels)})
        if not knows_them:
            self.label_instruction = "\n".join([FOR_LABELS, *labels])
        assert recipe.teacher, "the recipe requires one for data.generate"
        if (count := recipe.teacher.examples) is None:
            count = 0 if knows_them else 1
        self.variant = f"{count} examples"
        if not count:
            return
        examples = people.examples(labels, count, invocation)
        self.examples = as_turns(examples)
        self.shown_prompts = {fingerprint(prompt_text(r)) for rs in examples.values() for r in rs}
        if unshown := [repr(label) for label in labels if not examples[label]]:
            self.notices.append(
                f"The teacher was shown no example of {first_few(unshown)}. From a label's name "
                "alone, a small model gets most rows wrong. Answer a few rows of each: those that "
                "are held out cannot be shown."
            )

    def _without_slips(self, rows: dict[str, int]) -> LabelSet:
        """`rows` has the count of each label."""
        commonest = {bare_label(label): label for label in sorted(rows, key=rows.__getitem__)}
        rare = {label for label, count in rows.items() if count < FEWEST_OF_A_LABEL}
        slips = [each for each in sorted(rare) if rows[each] < rows[commonest[bare_label(each)]]]
        if slips:
            pairs = [f"{each!r} for {commonest[bare_label(each)]!r}" for each in slips]
            self.notices.append(
                f"A few rows have {first_few(pairs)}. The teacher is offered only the usual "
                "spelling. Correct those rows, or the student learns both."
            )
        return LabelSet(tuple(each for each in rows if each not in slips), frozenset(rare))
