"""What a teacher's or a judge's stored reply becomes. No other row's is lost, or paid for again."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pydantic import JsonValue

from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.stages.data.excluded_written import question_hash
from xtrain_dagster.stages.data.quotes import holders
from xtrain_dagster.stages.data.wording import fingerprint, normalise
from xtrain_dagster.stages.generate.questions import ASIDE

BLANK_PAIR: JsonValue = {"question": "", "answer": ""}


class ReplyEraser:
    def __init__(self, eraser: Eraser, prompts: set[int], taught: set[str]) -> None:
        """`prompts` are the excluded rows' hashes; `taught`, the ids of all that a teacher gets."""
        self.quotes, self.prompts, self.taught = eraser.quotes, prompts, taught
        self.erased = {*eraser.ids, *map(str, prompts)}
        known = [each for exclusions in eraser.lists for each in exclusions.known.values()]
        self.questions = {question for each in known for question in each.questions}
        self.passages = {passage for each in known for passage in each.passages}

    def rewrite(self, about: Sequence[str], text: str) -> str | None:
        """None deletes it."""
        if self.erased.intersection(about):
            return None
        text = self._without_questions(text)
        if self.taught.intersection(about):  # To begin like an erased reply is not to quote it.
            return None if self._holds_a_prompt(text) else text
        return None if self.quotes.are_in(text) else text

    def _without_questions(self, text: str) -> str:
        """A blank pair keeps the reply valid, so that its passage is not asked about again."""
        with suppress(ValueError, LookupError, TypeError):  # It is no list of questions.
            pairs = json.loads(text)["pairs"]
            rest = [BLANK_PAIR if self._goes(p["question"], p["answer"]) else p for p in pairs]
            if rest != pairs:
                return json.dumps({"pairs": rest}, ensure_ascii=False)
        return text

    def _goes(self, question: str, answer: str) -> bool:
        plain = ASIDE.sub("", question.strip())
        is_listed = (
            question_hash(plain) in self.questions or fingerprint(normalise(plain)) in self.prompts
        )
        return is_listed or self._holds_a_prompt(f"{question} {answer}")

    def _holds_a_prompt(self, text: str) -> bool:
        return any(holders([text], self.passages))
