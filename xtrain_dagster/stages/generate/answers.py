"""`data.generate: answers`: the teacher answers the prompts that have no answer."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import Any

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.stages.asking.request import Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.data.eval_sets.answers import CALL, plain_answer, read_calls
from xtrain_dagster.stages.data.ingest import ReadFile
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message, Row
from xtrain_dagster.stages.data.wording import fingerprint, normalise, prompt_text
from xtrain_dagster.stages.evaluate.build_answering import (
    found_labels,
    listed_labels,
    usual_spellings,
)
from xtrain_dagster.stages.generate.examples import Answered, as_turns
from xtrain_dagster.stages.generate.stages import WritingPins
from xtrain_dagster.stages.generate.writer import CAUSES, Waiting, Written, why_failed

FOR_LABELS = "Reply with the one label that fits the user's message best, and nothing else. Labels:"
FOR_A_SCHEMA = "Reply with one JSON value that fits this JSON schema, and nothing else:"
FEWEST_ALIKE, MOST_ALIKE = 20, 500
"""From the first, it is no chance that all answers are the same. At the second, no more is paid."""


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
        self.instruction = self.variant = ""
        self.examples: tuple[Message, ...] = ()
        self.shown_prompts: set[int] = set()
        """Hashes of the examples' prompts."""
        if recipe.data.labels:
            self._hold_to_labels(invocation, Answered(files))
        elif self.schema is not None and self.schema != self.own.answer_schema:
            self.instruction = f"{FOR_A_SCHEMA}\n{pins.described_schema}"

    def request(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], about: tuple[str, ...]
    ) -> Request:
        turns = [{k: v for k, v in each.items() if k != "weight"} for each in messages]
        if self.instruction:
            system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            turns.insert(0, turn("system", "\n\n".join([*system, self.instruction])))
        return Request(
            messages=tuple(turns),
            about=about,
            tools=tuple(tools),
            labels=tuple(self.spellings),
            schema=self.schema,
            examples=self.examples,
            variant=self.variant,
        )

    def requests(self, waiting: Iterable[Waiting]) -> Iterator[Request]:
        for each in waiting:
            yield self.request(each.row.messages, each.row.tools, (each.row.id,))

    def write(
        self, waiting: Iterable[Waiting], total: int, teacher: Respondent
    ) -> Iterator[Written]:
        to_ask, to_read = tee(waiting)
        replies = teacher.ask(self.requests(to_ask), total, "prompts")
        said: Counter[str] = Counter()
        is_free_text = not self.spellings and self.schema is None
        for reply, each in zip(replies, to_read, strict=True):
            if reply.failure:
                yield Written(each.row.id, why_not=why_failed(reply))
                continue
            if len(said) < 2:
                said[normalise(reply.text)] += 1
                if is_free_text and len(said) == 1 and said.total() == MOST_ALIKE:
                    break
            yield self._written(each.row, reply.text.strip())
        if len(said) == 1 and said.total() >= FEWEST_ALIKE:
            self._doubt_one_answer(*said.popitem(), is_free_text=is_free_text)

    def _written(self, prompt: Row, text: str) -> Written:
        reply = turn("assistant", self.spellings.get(text, text))
        if prompt.tools and CALL in text:
            calls = read_calls(text, prompt.tools) or []
            known = {tool.get("function", tool).get("name") for tool in prompt.tools}
            if not calls or not all(n in known and isinstance(a, dict) for n, a in calls):
                return Written(
                    prompt.id, why_not=f"{CAUSES['unreadable']}: a call of no given tool"
                )
            reply["content"] = text.partition(CALL)[0].strip()
            reply["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments in calls
            ]
        return Written(prompt.id, Row("", "conversation", (*prompt.messages, reply), prompt.tools))

    def _doubt_one_answer(self, answer: str, count: int, *, is_free_text: bool) -> None:
        """Prompts may well share a label, and hardly a free text."""
        what = (
            f"{self.teacher_name} gave {count:,} prompts in a row the same answer, {answer[:80]!r}."
        )
        if is_free_text:
            raise StageError(
                f"teacher: {what} Check that it is a chat model and that the prompts are in the "
                "right column, or name another. If the answers are labels, set data.labels."
            )
        self.notices.append(what)

    def _hold_to_labels(self, invocation: Invocation, people: Answered) -> None:
        recipe, answers = invocation.recipe, people.answers()
        usual = usual_spellings(answers)
        if isinstance(recipe.data.labels, tuple):
            labels = listed_labels(recipe.data.labels)
        elif len(usual) < 2:
            raise UsageError(
                f"data.labels: auto takes the labels from the answered rows, and those have "
                f"{len(usual)}. List the labels, or answer a few rows of each."
            )
        else:
            labels = found_labels([text.strip() for text in usual.values()], answers.total())
        self.spellings = {label: usual.get(plain_answer(label), label) for label in labels}
        knows_them = {*map(plain_answer, labels)} <= {*map(plain_answer, self.own.labels)}
        if not knows_them:
            self.instruction = "\n".join([FOR_LABELS, *labels])
        assert recipe.teacher, "the recipe requires one for data.generate"
        if (count := recipe.teacher.examples) is None:
            count = 0 if knows_them else 1
        if not count:
            return
        examples = people.examples(labels, count, invocation)
        self.examples = as_turns(examples)
        self.shown_prompts = {fingerprint(prompt_text(r)) for rs in examples.values() for r in rs}
        if shown := [label for label in labels if examples[label]]:
            self.variant = hash_value([count, shown])
        if unshown := [repr(label) for label in labels if not examples[label]]:
            self.notices.append(
                f"The teacher was shown no example of {first_few(unshown)}. From a label's name "
                "alone, a small model gets most rows wrong. Answer a few rows of each: those that "
                "are held out cannot be shown."
            )
