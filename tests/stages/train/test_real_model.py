"""Every method through `xtrain run`, on SmolLM2-135M-Instruct and the shortest real rows."""

import json
import math
from pathlib import Path

import pytest
import yaml

from tests.product import xtrain
from tests.tiny import SMOL, shared_data, write_jsonl
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.train.history import History

pytestmark = pytest.mark.slow

ADAPTER = {"adapter": {"r": 8}}
SAMPLED = ADAPTER | {
    "num_generations": 4,
    "max_completion_tokens": 8,
    # The base model seldom ends on the right number so soon, and equal rewards teach nothing.
    "rewards": ["numeric_answer", {"name": "regex", "pattern": r"\d"}],
}
METHODS = {
    "full": ("clinc-banking/train.jsonl", {}),
    "lora": ("clinc-banking/train.jsonl", {}),
    "qlora": ("clinc-banking/train.jsonl", {}),
    "dora": ("clinc-banking/train.jsonl", {}),
    "cpt": ("text/pride-and-prejudice.txt", {}),
    "dpo": ("preference/pairs.jsonl", ADAPTER),
    "orpo": ("preference/pairs.jsonl", ADAPTER),
    "kto": ("preference/pairs.jsonl", ADAPTER),
    "grpo": ("gsm8k/train.jsonl", SAMPLED),
    "gspo": ("gsm8k/train.jsonl", SAMPLED),
}


def short_rows(name, count=24):
    lines = shared_data(name).read_text(encoding="utf-8").splitlines()
    if name.endswith(".txt"):
        return [{"text": line} for line in lines if 100 < len(line) < 160][:count]
    rows = [json.loads(line) for line in dict.fromkeys(lines)]
    usable = [row for row in rows if all(row.values()) and len({*row.values()}) == len(row)]
    return sorted(usable, key=lambda row: len(str(row)))[:count]


def run(kind, *arguments, model=SMOL):
    data, method = METHODS[kind]
    write_jsonl(Path(f"recipes/{kind}.jsonl"), short_rows(data))
    recipe = {
        "meta": {"project": "tests", "run_name": kind},
        "hardware": {"name": "local", "gpus": 0},
        "autotune": {"enabled": False},
        "model": {"name": model},
        "data": {"source": "local", "path": f"{kind}.jsonl", "seq_len": 128, "packing": False},
        "train": {
            "backend": "trl_cpu",
            "method": {"kind": kind, **method},
            "schedule": {"max_steps": 5},
            "batch": {"per_device": 4 if method is SAMPLED else 2, "grad_accum": 1},
        },
        "eval": {"harness": {"tasks": []}},
        "quantize": {"enabled": False},
    }
    Path(f"recipes/{kind}.yaml").write_text(yaml.safe_dump(recipe))
    done = xtrain("run", kind, "--json", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["stages"]


def curve_of(stages, kind):
    metrics = stages["checkpoint"]["metrics"]
    curve = History.read(Path(stages["checkpoint"]["path"], "history.json")).curve
    print(kind, [round(point["loss"], 3) for point in curve], metrics["peak_memory_bytes"])
    assert (metrics["method"], metrics["steps"], metrics["path"]) == (kind, 5, "fast")
    assert all(math.isfinite(point["loss"]) for point in curve)
    assert any(point["grad_norm"] > 0 for point in curve)
    return curve


@pytest.mark.parametrize("kind", METHODS)
def test_a_method_runs_five_steps(kind):
    assert len(curve_of(run(kind, "--to", "checkpoint"), kind)) == 5


def test_dpo_starts_from_the_release_that_supervised_training_made():
    assert run("lora")["published_listing"]["metrics"]["release"] == 1
    stages = run("dpo", model="release:lora")
    # The release is also the reference, so at first no reply is preferred.
    assert curve_of(stages, "dpo")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert read_receipt(Path(stages["receipt"]["path"])).base_model.name == "release:lora@1"
