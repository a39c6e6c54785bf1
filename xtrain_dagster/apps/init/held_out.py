"""The share of the rows that the gate's test gets, and how their answers are marked."""

import math
from dataclasses import dataclass

from xtrain_dagster.apps.init.columns import LABEL_NAMES, Values
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.survey import Survey
from xtrain_dagster.apps.init.waiting import FEWEST_PROMPTS
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.stages.data.authors import FEWEST_OF_PEOPLE
from xtrain_dagster.stages.data.eval_sets.answers import has_thoughts, read_json
from xtrain_dagster.stages.data.row import Message, with_reply
from xtrain_dagster.stages.data.wording import prompt_text

SHARES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
ENOUGH_ITEMS = 300
PEOPLES_ITEMS = 1.5 * FEWEST_OF_PEOPLE
"""A run needs that many to test on people's answers, and its draw may fall short of the share."""
LARGER_SHARE = 0.3
SHORT_ANSWER = 40
SHORT_WORDS = 4
ROWS_A_LABEL = 4
FEWEST_A_PASSAGE, MOST_A_PASSAGE, ENOUGH_QUESTIONS = 3, 10, 100


@dataclass(frozen=True)
class TestShare:
    share: float
    rows: int
    """About as many as that share is today."""
    metric: str
    reason: str
    labels: str | list[str] | None
    by_teacher: bool
    """Whether its answers are the teacher's."""


def questions_per_passage(found: Survey) -> int:
    """More where the passages are few, so that there is a test."""
    wanted = math.ceil(ENOUGH_QUESTIONS / max(found.total_waiting, 1))
    return min(max(wanted, FEWEST_A_PASSAGE), MOST_A_PASSAGE)


def rows_in_all(found: Survey) -> int:
    """Once the teacher has written its own."""
    if found.generate == "questions":
        return found.total + questions_per_passage(found) * found.total_waiting
    return found.total + (found.total_waiting if found.generate else 0)


def choose_test(found: Survey, options: InitOptions, place: str) -> TestShare:
    """The least share that gives enough items, and at most a fifth unless people's are few."""
    _require_prompts(found, place)
    by_teacher = bool(found.generate) and found.total * LARGER_SHARE < PEOPLES_ITEMS
    total = rows_in_all(found) if by_teacher else found.total
    share = min((each for each in SHARES if each * total >= ENOUGH_ITEMS), default=SHARES[0])
    if found.generate and not by_teacher and share * total < PEOPLES_ITEMS:
        share = LARGER_SHARE
    good = [row for row in found.rows if row.label is not False]
    replies = [turn for row in good for turn in with_reply(row) if turn["role"] == "assistant"]
    metric, reason = _metric(replies)
    labels = None
    if options.wants_judge:
        metric, reason = "judge", "eval.judge marks each answer"
    elif found.generate == "questions":
        if by_teacher:
            metric, reason = "loss", "on questions that the teacher wrote and training never sees"
        elif metric == "exact_match":
            metric, reason = "contains", "the answers are a few words"
    elif labels := _labels(found, options, replies, place):
        metric, reason = "exact_match", "the answers are labels"
    return TestShare(share, round(share * total), metric, reason, labels, by_teacher)


def _require_prompts(found: Survey, place: str) -> None:
    if found.generate == "questions":
        if (count := rows_in_all(found)) < FEWEST_PROMPTS:
            raise UsageError(
                f"{place} has text for about {count} questions. Training and a test need "
                f"{FEWEST_PROMPTS}, so add documents."
            )
        return
    rows = [*found.rows, *found.waiting] if found.generate else found.rows
    if (count := len({prompt_text(r) for r in rows if r.label is not False})) < FEWEST_PROMPTS:
        hint = " If each line is a prompt, pass --generate answers." if found.kind == "text" else ""
        raise UsageError(
            f"{place} has {count} different prompts. Training and a test need "
            f"{FEWEST_PROMPTS}.{hint}"
        )


def _labels(
    found: Survey, options: InitOptions, replies: list[Message], place: str
) -> str | list[str] | None:
    answers = {reply["content"].strip() for reply in replies}
    if given := options.label_list:
        if others := sorted(answers - {*given}):
            raise UsageError(f"--labels lacks answers that {place} has: {first_few(others)}.")
        return given
    if replies and (_metric(replies)[0] != "exact_match" or any(map(has_thoughts, replies))):
        return None  # A label leaves thoughts no room.
    column = found.columns.get("output", "")
    if found.generate and Values(column, []).is_named(LABEL_NAMES):
        if len(answers) < 2:
            raise UsageError(
                f"{place} has prompts without answers, and its column {column!r} does not show "
                "the labels. For a teacher to fill it in, list them, as in --labels A,B,C, or "
                "answer a row of each."
            )
        return "auto"
    # People may have answered only a few rows of each label, as examples.
    recurrence = 2 if found.generate else ROWS_A_LABEL
    return "auto" if 1 < len(answers) <= len(replies) / recurrence else None


def _metric(replies: list[Message]) -> tuple[str, str]:
    texts = [reply["content"].strip() for reply in replies]
    if any("tool_calls" in reply for reply in replies):
        return "tool_call", "the replies call tools"
    if texts and all(isinstance(read_json(text), dict | list) for text in texts):
        return "json_match", "the answers are JSON"
    short = [len(text) <= SHORT_ANSWER and len(text.split()) <= SHORT_WORDS for text in texts]
    if texts and (sum(short) >= 0.9 * len(texts) or len(set(texts)) <= len(texts) / 20):
        return "exact_match", "the answers are labels or a few words"
    return "loss", "free text has no one right wording"
