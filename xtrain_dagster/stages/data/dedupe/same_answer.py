"""Whether two rows that look alike also have the same answer."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher

from xtrain_dagster.stages.data.dedupe.minhash import jaccard, shingles
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.wording import (
    answers,
    fingerprint,
    normalise,
    prompt_text,
    system_text,
)

SHORT_ANSWER = 40
"""Up to this many characters an answer is a label, a name or a figure, where each word counts."""
ALIKE = 0.5
SAME_SYSTEM = 0.85
_WORD = re.compile(r"-?\d+(?:[.,]\d+)*|\w+|[^\w\s.,;:!?'\"“”‘’。、]")


def same_answer(
    ours: Row,
    theirs: Row,
    paraphrase: Callable[[str, str], bool] = lambda *_: False,
    *,
    corrects: bool = False,
) -> bool:
    """False for rows that share a long context and differ in the answer or the system prompt.

    With `corrects`, another answer to the very same prompt is a correction, and counts as the same.
    """
    if _overlap(system_text(ours), system_text(theirs)) < SAME_SYSTEM:
        return False
    has_one_answer = ours.kind in ("conversation", "prompt")
    if corrects and has_one_answer and prompt_text(ours) == prompt_text(theirs):
        return True
    if _calls(ours) != _calls(theirs):
        return False
    left, right = answers(ours), answers(theirs)
    return len(left) == len(right) and all(
        _same_words(a, b)
        if max(len(a), len(b)) <= SHORT_ANSWER
        else _overlap(a, b) >= ALIKE or paraphrase(a, b)
        for a, b in zip(left, right, strict=True)
    )


def words_hash(answer: str) -> int:
    """The same for answers that differ only in case, spacing and punctuation."""
    return fingerprint(repr(_WORD.findall(normalise(answer))))


def _calls(row: Row) -> list[object]:
    turns = (*row.messages, *row.chosen, *row.rejected)
    return [call["function"] for turn in turns for call in turn.get("tool_calls", ())]


def _overlap(a: str, b: str) -> float:
    return 1.0 if a == b else jaccard(shingles(a), shingles(b))


def _same_words(a: str, b: str) -> bool:
    """Apart from punctuation and typing slips."""
    if a == b:
        return True
    left, right = _WORD.findall(a), _WORD.findall(b)
    return len(left) == len(right) and all(map(_same_word, left, right))


def _same_word(a: str, b: str) -> bool:
    is_spelt = (a + b).isalpha() and (a + b).isascii() and abs(len(a) - len(b)) <= 1
    return a == b or (is_spelt and SequenceMatcher(None, a, b).ratio() >= 0.8)
