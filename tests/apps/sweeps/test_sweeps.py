"""`xtrain sweep` on the tiny model."""

import csv
import json
import signal
import subprocess
from collections import Counter
from pathlib import Path

import dagster as dg
import pytest

from tests.daemon import descendants, runs
from tests.product import TEST, TRAIN, XTRAIN, built, gated_recipe, run_here, xtrain_json
from tests.stages.data.said import MIXED, give
from tests.tiny import write_jsonl
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.resources.launcher import InProcessLauncher, WorkerLauncher

pytestmark = pytest.mark.api

LR = "train.optimizer.lr"
RECIPE = {"data.eval_split": 0.2, "train.schedule.epochs": 4}


@pytest.fixture
def _no_workers(monkeypatch):
    monkeypatch.setattr(WorkerLauncher, "run", InProcessLauncher.run)


def builds(stage):
    with open_instance(Home.from_environment()) as instance:
        records = instance.fetch_materializations(dg.AssetKey(["adhoc", stage]), 100).records
    return Counter(r.asset_materialization.metadata["status"].value for r in records)


@pytest.mark.usefixtures("_no_workers")
def test_six_trials_survive_a_kill_share_their_data_and_prune_a_hopeless_rate(
    bench, capsys, webhook, monkeypatch
):
    monkeypatch.setenv("XTRAIN_SEND", "1")
    recipe = gated_recipe(bench, RECIPE | {"automation.webhook_env": "HOOK"})
    arguments = ["sweep", "tiny", "--over", f"{LR}=1e9,1e-6,1e-2,1e-3,2e-3,3e-4"]
    home = Home.from_environment().root
    process = subprocess.Popen([*XTRAIN, *arguments], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: [*home.glob("recipes/*_trial_2/checkpoint.begun")], 600)
        assert "running already" in xtrain_json(capsys, *arguments)[1]["error"]
    finally:
        family = descendants(process.pid)
        process.send_signal(signal.SIGKILL)
        process.wait()
    wait_for(lambda: all(has_ended(each.pid) for each in family))

    code, result = xtrain_json(capsys, *arguments)
    assert code == 0, result
    trials = {trial["values"][LR]: trial for trial in result["trials"]}
    assert sorted(trials) == [1e-6, 3e-4, 1e-3, 2e-3, 1e-2, 1e9]
    assert trials[1e9]["state"] == trials[1e-6]["state"] == "pruned"
    assert [(point["step"], point["total"]) for point in trials[1e-6]["curve"]] == [(10, 40)]
    assert result["best"] == trials[1e-2]
    assert trials[1e-2]["loss"] < trials[2e-3]["loss"] < trials[1e-3]["loss"]
    for stage in ("source_rows", "dataset_shards", "token_shards"):
        assert builds(stage)["built"] == 1
        assert builds(stage)["reused"] >= 5
    assert (
        len(runs(tags={"dagster/partition": Path(result["table"]).parent.name + "_trial_1"})) == 1
    )
    assert (builds("eval_report"), webhook.texts) == (Counter(), [])
    with open(result["table"], newline="") as file:
        assert next(csv.DictReader(file))[LR] == "0.01"
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")

    before = len(runs())
    assert xtrain_json(capsys, *arguments)[1] == result
    assert len(runs()) == before + 1  # The one that finds the data unchanged.
    monkeypatch.delenv("XTRAIN_SEND")
    for outcome in (
        run_here(result["best_recipe"], to="checkpoint"),
        run_here(recipe, to="checkpoint", overrides={LR: 0.01}),
    ):
        assert built(outcome) == []
        assert outcome.stages["checkpoint"].metrics["eval_loss"] == result["best"]["loss"]


@pytest.mark.usefixtures("_no_workers")
def test_trials_are_not_ranked_on_the_gates_items(bench, capsys):
    # With `report_only`, the gate takes no half of the validation rows for itself.
    changes = {"data.eval_path": "held.jsonl", "train.schedule.epochs": 1}
    gated_recipe(bench, changes | {"eval.regression.per_task.validation_loss": "report_only"})
    as_turns = [
        {
            "messages": [
                {"role": "user", "content": row["prompt"].upper()},
                {"role": "assistant", "content": "fruit"},
            ]
        }
        for row in TEST[:2]
    ]
    held, arguments = bench.data.parent / "held.jsonl", ["sweep", "tiny", "--over", f"{LR}=0.01"]
    write_jsonl(held, as_turns)
    code, result = xtrain_json(capsys, *arguments)
    assert (code, builds("checkpoint")) == (2, Counter())
    assert "that the gate does not score, and none is left" in result["error"]

    write_jsonl(held, [*TRAIN[:8], *as_turns])
    code, result = xtrain_json(capsys, *arguments)
    assert code == 0, result
    best = run_here(result["best_recipe"], to="checkpoint")
    assert built(best) == []
    assert best.stages["token_shards"].metrics["eval_rows"] == 8


@pytest.mark.usefixtures("_no_workers")
def test_a_trial_that_cannot_run_fails_alone_and_new_data_starts_a_new_sweep(bench, capsys):
    bench.recipe({"train.optimizer.lr_min": 0.005, "train.schedule.epochs": 1})
    arguments = ["sweep", "tiny", "--over", f"{LR}=0.001,0.01"]
    first = xtrain_json(capsys, *arguments)[1]
    assert [trial["state"] for trial in first["trials"]] == ["failed", "complete"]
    assert "lr_min" in first["trials"][0]["error"]
    write_jsonl(bench.data / "more.jsonl", TEST)
    second = xtrain_json(capsys, *arguments)[1]
    assert second["table"] != first["table"], json.dumps(second)
    assert second["best"]["loss"] != first["best"]["loss"]


@pytest.mark.slow
@pytest.mark.usefixtures("_no_workers")
def test_trials_read_the_recipes_feedback_up_to_one_entry(bench, capsys):
    give(bench, ("c1", "one", "a", "b"), ("c2", "two", "a", "b"))
    bench.recipe(MIXED | {"data.eval_split": 0.2, "train.schedule.epochs": 1})
    result = xtrain_json(capsys, "sweep", "tiny", "--over", f"{LR}=0.01")[1]
    (trial,) = Home.from_environment().root.glob("sweeps/*/trials/*.yaml")
    recipes = (load_recipe(path).recipe for path in (trial, Path(result["best_recipe"])))
    assert [each.data.mix[0].feedback_of for each in recipes] == ["tiny@2", "tiny"]
