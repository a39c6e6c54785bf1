"""Builds `answering`: the system prompt and the labels, from the recipe and its own rows."""

from collections import Counter
from collections.abc import Iterator, Sequence

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.inference.answering import ANSWERING, Answering
from xtrain_dagster.stages.data.eval_sets.answers import (
    THINK,
    THINK_END,
    final_answer,
    plain_answer,
)
from xtrain_dagster.stages.data.eval_sets.test_set import system_prompt_of
from xtrain_dagster.stages.data.parts import read_parts
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.shards import Split, read_groups, rows_in
from xtrain_dagster.stages.evaluate.stages import AnsweringInputs, AnsweringPins
from xtrain_dagster.store.entry import Output

MOST_FOUND = 2000
LONGEST_ONE_OFF = 100
"""In characters. Longer answers are labels only if they recur, as canned replies do."""
SPLITS: tuple[Split, ...] = ("train", "eval", "test")
WITHOUT_LABELS = "Remove data.labels, and the model writes its answers freely"


def build(job: Job[AnsweringPins, AnsweringInputs], reporter: Reporter) -> Output:
    data = job.recipe.data
    prompt, notices = _system_prompt(_own_rows(job.inputs), data.system_prompt)
    answering = Answering(
        system_prompt=prompt,
        answer_schema=job.pins.answer_schema,
        max_new_tokens=job.recipe.eval.max_new_tokens,
    )
    if data.labels:
        written = Counter(text for row in _own_rows(job.inputs) for text in _answers(row))
        # Of the texts that count as one answer, the model learns the commonest.
        usual = {
            plain_answer(text): text for text in sorted(written, key=lambda t: (written[t], t))
        }
        if data.labels == "auto":
            labels = _found([text.strip() for text in usual.values()], written.total())
        else:
            labels = _listed(data.labels)
            if unseen := [repr(each) for each in labels if plain_answer(each) not in usual]:
                notices.append(f"data.labels lists {first_few(unseen)}, which no row has.")
        spelt = {label: usual.get(plain_answer(label), label) for label in labels}
        spellings = {label: text for label, text in spelt.items() if text != label}
        answering = Answering(system_prompt=prompt, labels=labels, spellings=spellings)
    answering.write(job.out / ANSWERING)
    return Output(identity=hash_file(job.out / ANSWERING), notices=tuple(notices))


def _own_rows(inputs: AnsweringInputs) -> Iterator[Row]:
    """Those of the main source that are kept, to train on or held out."""
    parts = read_parts(inputs.source_rows.path)
    own = (table for part, table in parts.items() if part.role == "own")
    ids = {each for table in own for each in table["id"].to_pylist()}
    for split in SPLITS:
        for group in read_groups(inputs.dataset_shards.path, split):
            yield from (row for row in rows_in(group) if row.id in ids)


def _system_prompt(rows: Iterator[Row], default: str | None) -> tuple[str | None, list[str]]:
    """The one that a question without its own is to get, and what to tell the user."""
    found: set[str] = set()
    for row in rows:
        # Rows without one of their own have been given the default.
        own = system_prompt_of(row.messages)
        if own is None or own == default:
            return default or None, []
        found.add(own)
    if len(found) == 1:
        unused = "data.system_prompt did not apply, because every row has one and the same other."
        return found.pop(), [unused] if default else []
    if default or not found:
        return default or None, []
    return None, [
        f"The rows have {len(found):,} different system prompts, so the release has none of its "
        "own, and each request must bring one. To give it one, set data.system_prompt."
    ]


def _answers(row: Row) -> Iterator[str]:
    """The replies that the row teaches. A release that is held to labels can give no other."""
    if row.label is False:
        return
    for turn in with_reply(row)[1:]:
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        thought = turn.get("reasoning_content") or turn["content"].rpartition(THINK_END)[0]
        if thought.strip().removeprefix(THINK).strip():
            raise UsageError(
                f"data.labels: row {row.id} reasons before its answer, and a model that is held to "
                f"labels answers at once. {WITHOUT_LABELS}; or take the reasoning out of the rows."
            )
        if turn.get("tool_calls"):
            raise UsageError(
                f"data.labels: row {row.id} teaches a tool call, and a model that is held to "
                f"labels makes none. {WITHOUT_LABELS}; or give such turns weight 0."
            )
        if (text := final_answer(turn["content"])).strip():
            yield text


def _found(labels: Sequence[str], answers: int) -> tuple[str, ...]:
    if len(labels) < 2:
        raise UsageError(
            f"data.labels: auto needs two different answers, and the rows have {len(labels)}. "
            "List the labels, or remove data.labels."
        )
    longest = max(labels, key=len)
    if len(labels) > MOST_FOUND or (2 * len(labels) > answers and len(longest) > LONGEST_ONE_OFF):
        raise UsageError(
            f"data.labels: auto found {len(labels):,} different answers among {answers:,}, such as "
            f"{longest[:60]!r}, which is free text. {WITHOUT_LABELS}; or list the labels. In a "
            "chat, give weight 0 to the replies that are no labels."
        )
    return tuple(sorted(labels))


def _listed(listed: Sequence[str]) -> tuple[str, ...]:
    labels = {plain_answer(each): each.strip() for each in listed}
    if "" in labels or len(labels) < 2:
        raise UsageError("data.labels: list at least two different labels, and no empty one.")
    return tuple(sorted(labels.values()))
