"""The system prompt and the labels that a recipe and its rows come to."""

import pytest

from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.evaluate.stages import read_answering

AUTO = {"data.labels": "auto"}
QUESTIONS = [row["prompt"] for row in topic_rows(24)]
CALL = {"tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}


def chats(answers, systems=(None,)):
    """An answer is a text, or a whole turn's fields."""
    rows = []
    for n, question in enumerate(QUESTIONS):
        answer, system = answers[n % len(answers)], systems[n % len(systems)]
        reply = {"content": answer} if isinstance(answer, str) else answer
        turns = [{"role": "user", "content": question}, {"role": "assistant", **reply}]
        rows.append({"messages": [{"role": "system", "content": system}] * bool(system) + turns})
    return rows


def decided(bench, rows, changes):
    write_jsonl(bench.data / "rows.jsonl", rows)
    bench.build("dataset_shards", changes)
    run = Run(bench.invocation(changes), ["answering"])
    entry, _ = run.obtain(STAGES["answering"], lambda s, job: run_build(s.build, job, Silence()))
    return read_answering(entry), " ".join(entry.manifest.output.notices)


@pytest.mark.parametrize(
    ("systems", "default", "served", "note"),
    [
        ([None], None, None, ""),
        ([None], "Sort.", "Sort.", ""),
        (["Name it."], None, "Name it.", ""),
        (["Name it."], "Sort.", "Name it.", "data.system_prompt did not apply"),
        (["Name it.", None], None, None, "do not all have the same"),
        (["Name it.", "Other."], None, None, "do not all have the same"),
        (["Name it.", None], "Sort.", "Sort.", ""),
    ],
)
def test_the_system_prompt_is_one_that_was_trained_on(bench, systems, default, served, note):
    found, notices = decided(bench, chats(["a", "b"], systems), {"data.system_prompt": default})
    assert (found.system_prompt, found.labels) == (served, ())
    assert note in notices
    assert bool(note) == bool(notices)


def test_auto_takes_the_own_rows_answers_as_exact_match_tells_them_apart(bench):
    answers = ["caf\u00e9", "caf\u00e9", "cafe\u0301", " 7", "Yes", "yes", "<think>\n</think>\nyes"]
    write_jsonl(bench.folder / "recipes/chat.jsonl", [{"prompt": "Hi", "completion": "Hello!"}])
    changes = AUTO | {"data.mix": [{"path": "chat.jsonl"}], "eval.max_new_tokens": 1}
    found, _ = decided(bench, chats(answers), changes)
    assert found.labels == ("7", "Yes", "caf\u00e9", "yes")
    assert (found.spellings, found.max_new_tokens) == ({"7": " 7"}, None)


def test_the_label_of_a_row_that_was_replaced_goes(bench):
    rows = [row | {"id": n} for n, row in enumerate(chats(["a", "b"]))]
    typo = chats(["typo"])[0] | {"id": 0}
    assert decided(bench, [typo, *rows], AUTO | {"data.id_column": "id"})[0].labels == ("a", "b")


def test_the_label_of_an_excluded_row_goes(bench):
    rows = [*chats(["a", "b"]), {"prompt": "Who called today?", "completion": "Ann Example"}]
    assert decided(bench, rows, AUTO)[0].labels == ("Ann Example", "a", "b")
    kept = read_split(bench.build("dataset_shards", AUTO)["dataset_shards"].path, "train")
    (row,) = (row for row in kept if row.messages[-1]["content"] == "Ann Example")
    (bench.folder / "recipes/gone.txt").write_text(row.id)
    assert decided(bench, rows, AUTO | {"data.exclude": "gone.txt"})[0].labels == ("a", "b")


def test_listed_labels_hold_whatever_their_order(bench):
    found, notices = decided(bench, chats(["b", "a"]), {"data.labels": ["c", "b", "a"]})
    assert found.labels == ("a", "b", "c")
    assert notices == "data.labels lists 'c', which no row has."


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (["same"], "needs two different answers"),
        ([f"{n} {'word ' * 30}" for n in range(24)], "which is free text"),
        (["a", "<think>It is round.</think>b"], "reasons before its answer"),
        (["a", {"content": "b", "reasoning_content": "It is round."}], "reasons before"),
        (["a", "b", {"content": "", **CALL}], "teaches a tool call"),
    ],
)
def test_rows_that_labels_cannot_stand_for_are_refused(bench, answers, cause):
    with pytest.raises(UsageError, match=cause):
        decided(bench, chats(answers), AUTO)
