"""What a teacher's or a judge's stored reply becomes. No other row's is lost, or paid for again."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pydantic import JsonValue

from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.stages.data.excluded_written import question_hash
from xtrain_dagster.stages.data.quotes import holders
from xtrain_dagster.stages.generate.questions import ASIDE

BLANK_PAIR: JsonValue = {"question": "", "answer": ""}


class ReplyEraser:
    def __init__(self, eraser: Eraser, erased: set[str], taught: set[str]) -> None:
        """`erased` are the ids of rows and items; `taught`, of all that a teacher is given."""
        self.quotes, self.erased, self.taught = eraser.quotes, erased, taught
        known = [each for exclusions in eraser.lists for each in exclusions.known.values()]
        self.questions = {question for each in known for question in each.questions}
        self.passages = {passage for each in known for passage in each.passages}

    def rewrite(self, about: Sequence[str], text: str) -> str | None:
        """None deletes it."""
        rows = {each.partition(":")[0] for each in about}
        if self.erased & {*rows, *about}:
            return None
        text = self._without_questions(text)
        if rows & self.taught:  # To begin like an erased reply is not yet to quote it.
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
        is_listed = question_hash(ASIDE.sub("", question.strip())) in self.questions
        return is_listed or self._holds_a_prompt(f"{question} {answer}")

    def _holds_a_prompt(self, text: str) -> bool:
        return any(holders([text], self.passages))
