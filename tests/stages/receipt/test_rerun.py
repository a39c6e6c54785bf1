"""`xtrain verify --rerun`."""

import shutil

import pytest

from tests.product import MORE, built, gated_recipe, run_here, xtrain_json
from tests.tiny import write_jsonl
from xtrain_dagster.assets import assembly
from xtrain_dagster.cli.rerun import rerun_receipt
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.resources.launcher import InProcessLauncher
from xtrain_dagster.stages.receipt.comparison import compare
from xtrain_dagster.stages.train import tuning
from xtrain_dagster.stages.train.plan import Tuning
from xtrain_dagster.store.entry import Manifest

STAGES = ["source_rows", "dataset_shards", "token_shards", "checkpoint", "merged_weights"]
SAME = dict.fromkeys(STAGES, "same")


def stored(bench):
    manifests = map(Manifest.read, (bench.folder / "home" / "store").glob("*/*/manifest.json"))
    return {manifest.kind: manifest for manifest in manifests}


@pytest.fixture
def _no_workers(monkeypatch):
    monkeypatch.setattr(assembly, "launcher_resource", InProcessLauncher)


@pytest.mark.usefixtures("_no_workers")
def test_a_rerun_makes_the_same_weights_although_new_data_has_come(released, capsys):
    write_jsonl(released.data / "more.jsonl", MORE)
    (released.folder / "recipes" / "tiny.yaml").unlink()
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, found["rerun"]) == (0, {"reproduced": True, "stages": SAME, "conditions": []})
    assert list((released.folder / "home" / "store" / "scratch").iterdir()) == []


@pytest.mark.publishing
@pytest.mark.usefixtures("_no_workers")
def test_changed_data_comes_from_the_store_or_is_named(released, capsys):
    write_jsonl(released.data / "rows.jsonl", MORE)
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, "stored source_rows" in found["rerun"]["conditions"][0]) == (0, True)
    shutil.rmtree(released.folder / "home" / "store" / "source_rows")
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, "rows.jsonl has changed or is gone" in found["error"]) == (2, True)


@pytest.mark.publishing
@pytest.mark.usefixtures("_no_workers")
def test_a_receipt_that_misstates_its_weights_or_their_training_is_not_reproduced(released):
    receipt = read_receipt(released.folder / "home" / "releases" / "tiny" / "live")
    receipt.recipe_as_written["train"]["optimizer"]["lr"] = 0.0051
    receipt.files["model/model.safetensors"] = "0" * 64
    assert compare(receipt, stored(released)).stages == SAME | {
        "merged_weights": "differs in model/model.safetensors"
    }
    comparison = rerun_receipt(receipt, None, allow_code_execution=False)
    assert not comparison.reproduced
    assert comparison.stages["token_shards"] == "same"
    assert comparison.stages["checkpoint"] == "differs in adapter/adapter_model.safetensors"


@pytest.mark.publishing
@pytest.mark.usefixtures("_no_workers")
def test_a_warm_start_is_made_again_from_its_parent(released, capsys):
    write_jsonl(released.data / "more.jsonl", MORE)
    outcome = run_here(gated_recipe(released, {"train.warm_start.enabled": True}))
    assert outcome.stages["checkpoint"].metrics["warm_start"]["parent_release"] == 1
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, found["rerun"]["stages"]) == (0, SAME)


@pytest.mark.publishing
@pytest.mark.usefixtures("_no_workers")
def test_quantized_weights_are_made_again_too(released, capsys):
    recipe = gated_recipe(released, {"quantize": {"ptpc": False, "calibration_rows": 8}})
    assert "quantized_weights" in built(run_here(recipe, override_reason="it need not be good"))
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, found["rerun"]["stages"]["quantized_weights"]) == (0, "same")


@pytest.mark.publishing
def test_real_workers_take_the_plans_settings_and_the_base_release_from_the_receipt(
    released, capsys, monkeypatch
):
    recipe = gated_recipe(released, {"model.name": "release:tiny"}, name="second")
    with monkeypatch.context() as patch:  # As an autotune plan might have chosen.
        patch.setattr(tuning, "Tuning", lambda **f: Tuning(**f | {"micro_batch_tokens": 48}))
        outcome = run_here(recipe, override_reason="it need not be better")
    assert "checkpoint" in built(outcome)
    assert outcome.stages["checkpoint"].metrics["micro_batch_tokens"] == 48
    assert read_receipt(outcome.stages["receipt"].path).parent.recipe == "tiny"
    code, found = xtrain_json(capsys, "verify", "second", "--rerun")
    assert (code, found["rerun"]["stages"]) == (0, SAME)


@pytest.mark.slow
@pytest.mark.usefixtures("_no_workers")
def test_a_changed_schema_file_is_named(bench, capsys):
    write_jsonl(bench.data / "rows.jsonl", [row | {"completion": "1"} for row in MORE])
    (schema := bench.data.parent / "answer.json").write_text('{"type": "integer"}')
    built(run_here(bench.recipe({"data.answer_schema": "answer.json"})))
    schema.write_text('{"type": "number"}')
    shutil.rmtree(bench.folder / "home" / "store" / "source_rows")
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, "the answers' schema changed" in found["error"]) == (2, True)
