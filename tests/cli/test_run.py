import json
import shutil
import signal
import subprocess
from pathlib import Path

import dagster as dg
import psutil
import pytest

from tests.product import STAGES, XTRAIN, built, gated_recipe, run_here, xtrain, xtrain_json
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.cli.summary import print_summary
from xtrain_dagster.launching.instance import open_instance


def test_a_run_builds_every_stage_in_workers_and_the_next_loads_no_torch(bench):
    on = {"autotune": {"budget_seconds": 10}, "quantize": {"ptpc": False, "calibration_rows": 8}}
    recipe = gated_recipe(bench, on)
    first = xtrain("run", recipe, "--json")
    assert first.returncode == 0, first.stderr
    stages = json.loads(first.stdout)["stages"]
    assert {name: stage["status"] for name, stage in stages.items()} == dict.fromkeys(
        STAGES, "built"
    )
    assert stages["eval_report"]["metrics"]["tasks"]["topics"]["score"] > 90
    assert stages["quantized_weights"]["metrics"]["verdict"] == "pass"
    release = Path(stages["published_listing"]["path"])
    assert {"model", "bundle", "receipt.json", "listing.json"} <= {
        p.name for p in release.iterdir()
    }
    assert json.loads(Path("out/mindxtrain.tuned.yaml").read_text())

    second = xtrain("run", recipe, PYTHONPROFILEIMPORTTIME="1")
    lines = second.stdout.splitlines()
    assert lines[1].split() == ["task", "baseline", "candidate", "change", "quantized"]
    assert [line.split()[1] for line in lines[5:16]] == ["reused"] * 11
    imported = {line.split("|")[-1].strip() for line in second.stderr.splitlines()}
    assert "dagster" in imported
    assert not imported & {"torch", "transformers", "lm_eval", "datasets"}
    assert len(list((bench.folder / "home" / "logs").iterdir())) == 1, "no worker was started"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.optimiser.lr": 1}, "unknown key train.optimiser. Did you mean optimizer?"),
        ({"hardware.gpus": 4}, "4 GPUs are refused"),
        ({"data.path": "absent.jsonl"}, "absent.jsonl"),
        ({"data.path": "broken.jsonl"}, "broken.jsonl"),
        ({"model.name": "no/such/model"}, "no/such/model is neither a folder nor a model"),
        ({"train.backend": "axolotl"}, "xtrain backend install axolotl"),
        ({"publish.hf.repo": "a/b"}, "an ungated model never leaves the machine"),
    ],
)
def test_a_mistake_gives_a_short_error_and_exit_code_2(bench, capsys, changes, cause):
    recipe = bench.recipe(changes)
    recipe.with_name("broken.jsonl").write_text('{"prompt": "a", "completion": \n' * 30)
    assert main(["run", str(recipe), "--json", "--send"]) == 2
    printed = capsys.readouterr()
    assert cause in json.loads(printed.out)["error"]
    assert cause in printed.err
    assert "Traceback" not in printed.err
    assert len(printed.err.splitlines()) < 14
    assert not (bench.folder / "home" / "store" / "checkpoint").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["run", "absent"],
        ["run", "tiny", "--to", "x"],
        ["run", "tiny", "--set", "x"],
        ["rollback", "tiny"],
    ],
)
def test_wrong_usage_still_prints_one_json_object(bench, capsys, arguments):
    bench.recipe()
    code, printed = xtrain_json(capsys, *arguments)
    assert (code, printed["ok"]) == (2, False)


def test_check_fills_in_the_defaults_without_the_data(bench, capsys):
    code, recipe = xtrain_json(capsys, "check", bench.recipe({"data.path": "absent"}))
    assert (code, recipe["serve"]["port"]) == (0, 8000)


def test_a_recipe_from_elsewhere_runs_as_a_partition_of_adhoc(released, tmp_path):
    outside = shutil.copytree(released.folder / "recipes", tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="would share the releases"):
        run_here(outside / "tiny.yaml")
    recipe = (outside / "tiny.yaml").rename(outside / "my-try.yaml")
    assert built(run_here(recipe, to="checkpoint")) == []
    with open_instance(Home.from_environment()) as instance:
        assert instance.get_materialized_partitions(dg.AssetKey(["adhoc", "checkpoint"])) == {
            "my_try"
        }


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.faults
def test_a_stopped_run_leaves_no_worker_and_does_not_stay_started(released, number):
    slow = ["--set", "train.schedule.epochs=100", "--set", "train.batch.per_device=1"]
    log = released.folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen([*XTRAIN, "run", "tiny", *slow], stderr=output) as run,
    ):
        wait_for(lambda: "loss" in log.read_text())
        workers = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
    assert workers
    wait_for(lambda: all(has_ended(worker.pid) for worker in workers), seconds=10)
    assert run.returncode == (1 if number == signal.SIGTERM else -9)
    assert "Traceback" not in log.read_text()
    assert built(run_here("tiny")) == []
    with open_instance(Home.from_environment()) as instance:
        assert all(each.is_finished for each in instance.get_runs())


def test_the_summary_says_that_a_loss_which_fell_is_better(bench, capsys):
    outcome = run_here(bench.recipe({"data.eval_split": 0.2}))
    loss = outcome.stages["eval_report"].metrics["tasks"]["validation_loss"]
    print_summary(outcome)
    assert f"{100 * (1 - loss['score'] / loss['baseline']):.1f}% better" in capsys.readouterr().out
