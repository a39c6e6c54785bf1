"""The share of the rows that the gate's test gets, and how their answers are marked."""

from dataclasses import dataclass

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.eval_sets.answers import has_thoughts, read_json
from xtrain_dagster.stages.data.row import Message, Row, with_reply
from xtrain_dagster.stages.data.wording import prompt_text

FEWEST_PROMPTS = 20
SHARES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
ENOUGH_ITEMS = 300
SHORT_ANSWER = 40
SHORT_WORDS = 4
ROWS_A_LABEL = 4


@dataclass(frozen=True)
class TestShare:
    share: float
    rows: int
    """About as many as that share is today."""
    metric: str
    reason: str
    labelled: bool


def choose_test(rows: list[Row], total: int, place: str) -> TestShare:
    """The least share that gives enough items, and at most a fifth. `rows` is a sample."""
    good = [row for row in rows if row.label is not False]
    if (count := len({prompt_text(row) for row in good})) < FEWEST_PROMPTS:
        raise UsageError(
            f"{place} has {count} different prompts. Training and a test need {FEWEST_PROMPTS}."
        )
    share = min((each for each in SHARES if each * total >= ENOUGH_ITEMS), default=SHARES[0])
    replies = [turn for row in good for turn in with_reply(row) if turn["role"] == "assistant"]
    metric, reason = _metric(replies)
    answers = {reply["content"].strip() for reply in replies}
    labelled = metric == "exact_match" and 1 < len(answers) <= len(replies) / ROWS_A_LABEL
    labelled = labelled and not any(map(has_thoughts, replies))  # A label leaves them no room.
    return TestShare(share, round(share * total), metric, reason, labelled)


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
