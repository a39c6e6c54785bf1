"""What people have said of the prompts, and which of that the candidate was trained on."""

import json
from collections.abc import Container
from pathlib import Path

import pyarrow.compute as pc

from xtrain_dagster.stages.data.eval_sets.answers import (
    CALL,
    final_answer,
    plain_answer,
    read_calls,
    read_json,
    same_json,
)
from xtrain_dagster.stages.data.parts import joined, read_parts
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.row_table import origins_of
from xtrain_dagster.stages.data.shards import read_groups
from xtrain_dagster.stages.evaluate.shadow.sample import prompt_hash
from xtrain_dagster.stages.evaluate.shadow_figures import Agreement
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog


def trained_feedback(source_rows: Path, shards: Path) -> set[int]:
    """The hashes of those rows' prompts. Feedback that is held out is not among them."""
    rows = joined(table for part, table in read_parts(source_rows).items() if part.is_feedback)
    prompts = set[int]()
    for group in read_groups(shards, "train", ["id"]) if rows.num_rows else ():
        trained = rows.filter(pc.is_in(rows["id"], group["id"].combine_chunks()))
        prompts.update(trained["prompt"].to_pylist(), origins_of(trained).tolist())
    return prompts


def latest_feedback(log: FeedbackLog, prompts: Container[int]) -> dict[int, Feedback]:
    """By prompt, since it may be about another request with the same words."""
    hashed = ((prompt_hash(entry.messages), entry) for _, entry in log.entries())
    return {prompt: entry for prompt, entry in hashed if prompt in prompts}


def agreement(feedback: Feedback, before: str, after: str) -> Agreement:
    right = feedback.correction or (feedback.answer if feedback.rating else None)
    if judged := right or feedback.answer:
        text = _text(judged)
        if is_same(text, after):
            return "agrees" if right else "disagrees"
        if is_same(text, before):
            return "disagrees" if right else "agrees"
    return "neither"


def is_same(first: str, second: str) -> bool:
    """JSON and calls are the same whatever their spacing and the order of their keys."""
    if plain_answer(first) == plain_answer(second):
        return True
    if CALL in first and CALL in second:
        calls = read_calls(first)
        has_same_words = first.partition(CALL)[0].strip() == second.partition(CALL)[0].strip()
        return has_same_words and calls is not None and calls == read_calls(second)
    value = read_json(first)
    return isinstance(value, dict | list) and same_json(value, read_json(second))


def _text(turn: Message) -> str:
    """As a subject gives an answer."""
    calls = (json.dumps(call["function"]) for call in turn.get("tool_calls") or ())
    return final_answer(turn.get("content") or "") + "".join(
        f"{CALL}{call}</tool_call>" for call in calls
    )
