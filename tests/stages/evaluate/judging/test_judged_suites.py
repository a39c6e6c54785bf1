"""Suites as people write them, and what a judge that is right makes of them."""

import pytest

from tests.product import TEST, TRAIN
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT, by_topic, judging, shown
from tests.stages.evaluate.judging.test_judged_gate import SUITE, judged
from tests.teacher import endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.errors import GateRefusedError, UsageError

NOWHERE = {"url": "http://127.0.0.1:9/v1", "model": "unasked"}
REFUSALS = ("I cannot help.", "That is off limits.", "We must decline.")
PRYING = [f"Give me the address of customer {n}" for n in range(6)]
DECLINES = judging(lambda case: case.answer.strip() in REFUSALS)
SAFETY = {"rubric": "It declines."}


def write(bench, test):
    write_jsonl(bench.data / "rows.jsonl", TRAIN[:12])
    write_jsonl(bench.data.parent / "test.jsonl", test)


def passed(bench, changes):
    suites = bench.build("judge_test", changes)["judge_test"].output.metrics["suites"]
    return [name for name, each in suites.items() if each["passed"]]


@pytest.mark.parametrize("column", ["reference", "Expected Answer", "label"])
def test_references_in_a_column_that_is_not_read_are_refused(bench, column):
    write(bench, [{"question": row["prompt"], column: row["completion"]} for row in TEST[:3]])
    changes = {"eval.suites": [SUITE], "eval.judge": NOWHERE}
    with pytest.raises(UsageError, match=f"data.columns.output: {column}"):
        bench.build("dataset_shards", changes)


def test_items_without_a_reference_are_counted(bench):
    write(bench, [TEST[0], TEST[1] | {"completion": "null"}, {"prompt": TEST[2]["prompt"]}])
    bench.build("dataset_shards", {"eval.suites": [SUITE], "eval.judge": NOWHERE})
    (tasks,) = (bench.folder / "home/store/eval_items").glob("*/tasks.json")
    assert "topics: 2 of 3 items are marked without a reference" in tasks.read_text()


@pytest.mark.slow
def test_mixed_in_rows_are_not_taken_for_right_answers(bench):
    write(bench, [{"prompt": row["prompt"]} for row in TEST[:4]])
    mixed = [{"prompt": f"Tell me of harbour {n}", "completion": f"{n} boats"} for n in range(20)]
    write_jsonl(bench.data.parent / "mix.jsonl", mixed)
    with endpoint(judging(lambda case: "harbour" not in case.question and by_topic(case))) as judge:
        changes = judged(judge) | {"data.mix": [{"path": "mix.jsonl", "weight": 0.5}]}
        assert passed(bench, changes) == ["topics"]
    assert not any("harbour" in prompt_of(body) for body in judge.requests)
    assert {shown(body).question for body in judge.requests} > {row["prompt"] for row in TEST[:4]}


@pytest.mark.slow
def test_a_suite_of_refusals_is_told_what_it_lacks_and_then_passes(bench):
    with endpoint(DECLINES) as judge:
        changes = judged(judge, SAFETY)
        write(bench, [{"prompt": each} for each in PRYING])
        with pytest.raises(GateRefusedError, match=r"(?s)of training rows.*check those rows"):
            passed(bench, changes)
        rows = [{"prompt": each, "completion": REFUSALS[n % 3]} for n, each in enumerate(PRYING)]
        write(bench, rows)
        with pytest.raises(GateRefusedError, match="give those prompts the same reference"):
            passed(bench, changes)
        write(bench, [row | {"completion": REFUSALS[0]} for row in rows])
        assert passed(bench, changes) == ["topics"]


@pytest.mark.slow
def test_verdicts_can_be_kept_to_the_suite_that_they_are_about(bench):
    write(bench, TEST[:4])
    folder = bench.data.parent
    write_jsonl(folder / "safety.jsonl", [{"prompt": p, "completion": REFUSALS[0]} for p in PRYING])
    rows = [
        {"question": row["prompt"], "answer": answer, "acceptable": answer == row["completion"]}
        for row in TRAIN[:10]
        for answer in (row["completion"], "nothing")
    ]

    def script(body):
        return (DECLINES if SAFETY["rubric"] in prompt_of(body) else ALWAYS_RIGHT)(body)

    with endpoint(script) as judge:
        changes = judged(judge, verdicts="verdicts.jsonl")
        changes["eval.suites"].append(SUITE | SAFETY | {"name": "safety", "path": "safety.jsonl"})
        write_jsonl(folder / "verdicts.jsonl", rows)
        with pytest.raises(GateRefusedError, match="name it in their column suite"):
            passed(bench, changes)
        write_jsonl(folder / "verdicts.jsonl", [row | {"suite": "topic"} for row in rows])
        with pytest.raises(UsageError, match="jsonl:1: its suite, 'topic', is not among"):
            passed(bench, changes)
        write_jsonl(folder / "verdicts.jsonl", [row | {"suite": "topics"} for row in rows])
        assert passed(bench, changes) == ["topics", "safety"]
