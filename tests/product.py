"""The whole pipeline on the tiny model, through Dagster."""

import json
import os
import random
import subprocess
import sys

from tests.tiny import TOPICS, topic_rows, write_jsonl
from xtrain_dagster import run
from xtrain_dagster.resources.launcher import InProcessLauncher

XTRAIN = [sys.executable, "-m", "xtrain_dagster.cli"]
STAGES = [
    "source_rows",
    "dataset_shards",
    "token_shards",
    "autotune_plan",
    "checkpoint",
    "baseline_report",
    "eval_report",
    "quantized_weights",
    "serving_bundle",
    "receipt",
    "published_listing",
]
GATED = {
    "eval.suites": [{"name": "topics", "path": "test.jsonl", "metric": "exact_match"}],
    "eval.max_new_tokens": 4,
    "train.optimizer.lr": 0.005,
    "train.schedule.epochs": 16,
    # Two runs of this small an adapter differ by up to 15 points, which the gate would refuse.
    "eval.regression.release_threshold_pct": -20,
}
DEFAULT_GATE = {"eval.regression.release_threshold_pct": -1}
ROWS = topic_rows(200)
TRAIN, MORE, TEST = ROWS[:100], ROWS[100:140], ROWS[140:]


def gated_recipe(bench, changes=None, name="tiny"):
    """A recipe whose model learns the task, with a test set for the gate."""
    if not bench.data.exists():
        write_jsonl(bench.data / "rows.jsonl", TRAIN)
        write_jsonl(bench.data.parent / "test.jsonl", TEST)
    return bench.recipe(GATED | (changes or {}), name)


def mislabelled(rows):
    rng = random.Random(0)
    return [row | {"completion": rng.choice(list(TOPICS))} for row in rows]


def run_here(recipe, **options):
    """Workers cost seconds to start, so most tests do without."""
    return run(recipe, resources={"launcher": InProcessLauncher()}, **options)


def built(outcome):
    assert outcome.ok, outcome.error
    return [name for name, stage in outcome.stages.items() if stage.status == "built"]


def xtrain(*arguments, **environment):
    """The real command, in a process of its own."""
    command = [*XTRAIN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def xtrain_json(capsys, *arguments):
    """The exit code and the printed object of a command run in this process."""
    from xtrain_dagster.cli.main import main

    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)
