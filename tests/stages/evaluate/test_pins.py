import pickle
import subprocess
import sys

import pytest

from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.evaluate.pins import pin_items


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eval.harness.tasks": ["gsm8kk"]}, "no task gsm8kk. Did you mean gsm8k?"),
        ({"eval.harness.tasks": ["humaneval"]}, "humaneval runs the code.*allow_code_execution"),
        ({"eval.suites": [{"name": "a", "path": "no.jsonl"}]}, "suite a has no file .*no.jsonl"),
        ({"eval.suites": [{"name": "a", "path": "tiny.yaml", "metric": "no:f"}]}, "no module no "),
        ({"eval.suites": [{"name": "a", "path": "a", "metric": "exact"}]}, "use exact_match, "),
        ({"eval.suites": [{"name": "a", "path": "a"}] * 2}, "two tasks are called a"),
        ({"eval.regression.per_task": {"mmlu": -2}}, "per_task names mmlu"),
        ({"eval.harness.tasks": ["gsm8k"], "eval.harness.data_dir": "no"}, "is not a folder"),
        ({"eval.harness.tasks": ["gsm8k"], "eval.harness.data_dir": "data"}, "openai/gsm8k"),
        (
            {"eval.harness.tasks": ["cruxeval_output"], "eval.harness.allow_code_execution": True},
            "outside xtrain's sandbox",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_data_is_read(bench, changes, words):
    with pytest.raises(UsageError, match=words):
        bench.build("eval_report", changes)
    assert not (bench.folder / "home/store/source_rows").exists()


def test_a_default_task_that_runs_code_is_left_out_without_consent(bench):
    pins = pin_items(bench.invocation({"eval.harness": {}}))
    assert [task.name for task in pins.harness] == ["mmlu", "gsm8k", "ifeval"]
    assert pins.left_out == ("humaneval",)
    assert not pin_items(bench.invocation({"eval.harness": {}}, allow_code_execution=True)).left_out


def test_offline_data_enters_the_key_by_content_also_outside_its_folder(bench):
    card = bench.folder / "offline/openai/gsm8k/README.md"
    card.parent.mkdir(parents=True)
    card.write_text("---\nconfigs:\n- data_files:\n  - path: ../../../rows.jsonl\n---\n")

    def content(count):
        write_jsonl(bench.folder / "rows.jsonl", topic_rows(count))
        changes = {"eval.harness.tasks": ["gsm8k"], "eval.harness.data_dir": "../offline"}
        return pin_items(bench.invocation(changes)).content()

    assert content(3) == content(3) != content(4)


def test_pinning_imports_neither_lm_eval_nor_torch(bench):
    invocation = bench.invocation({"eval.harness": {}, "quantize.enabled": True})
    pin_items(invocation)
    code = """if True:
        import pickle, sys
        from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS
        QUANTIZED_WEIGHTS.pin(pickle.load(sys.stdin.buffer))
        print(*{"lm_eval", "torch", "numpy", "datasets", "quark"} & set(sys.modules), end="")
    """
    run = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(invocation), capture_output=True
    )
    assert (run.returncode, run.stdout) == (0, b""), run.stderr
