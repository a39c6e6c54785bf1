"""A GGUF release, and all that touches its weights."""

import pytest

from tests.llama import GGUF_RELEASE
from tests.product import MORE, built, gated_recipe, run_here, xtrain_json
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.live import live_release
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.quantize.gguf import export
from xtrain_dagster.stages.receipt.contents import published_names
from xtrain_dagster.store.store import Store

pytestmark = pytest.mark.llama


def test_the_file_is_the_releases_only_weights_and_is_in_its_receipt(released_gguf, capsys):
    folder = live_release("tiny").folder
    assert not list(folder.glob("model/*.safetensors*"))
    assert b"/tmp" not in (folder / "model" / "model.gguf").read_bytes()
    receipt = read_receipt(folder)
    assert published_names(receipt.files)["model.gguf"] == "model/model.gguf"
    stage = receipt.stages["quantized_weights"]
    assert stage.ingredients.pinned.keys() >= {"llama.cpp", "llama.cpp's converter"}
    # Two layers of 64 by (64 + 32 + 32 + 64 + 3 * 128), 512 embeddings, and five norms.
    assert stage.metrics["weights_by_type"] == {"Q8_0": 2 * 64 * 576 + 512 * 64, "F32": 5 * 64}
    card = (folder / "README.md").read_text()
    assert "library_name: gguf" in card
    assert "llama-server --model model.gguf" in card
    assert "quark" not in card
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0
    assert not Registry.of(Home.from_environment(), "tiny").rebuilt().state.pruned


def test_a_changed_file_is_found_and_mended(released_gguf, capsys):
    path = live_release("tiny").folder / "model" / "model.gguf"
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert xtrain_json(capsys, "verify", "tiny")[0] != 0
    home = Home.from_environment()
    registry = Registry.of(home, "tiny")
    damage = damage_of(registry.folder(1), registry.snapshot().live, SERVED, Store(home.store))
    assert damage.endswith("model.gguf has changed")
    built(run_here(gated_recipe(released_gguf, GGUF_RELEASE)))
    assert path.read_bytes() == content


def test_a_new_threshold_judges_the_same_file_again(released_gguf, monkeypatch):
    monkeypatch.setattr(export, "convert", None)
    changes = GGUF_RELEASE | {"quantize.threshold_pct": -11, "quantize.calibration_rows": 4}
    outcome = run_here(gated_recipe(released_gguf, changes), to="quantized_weights")
    assert built(outcome) == ["quantized_weights"]
    assert "calibration_rows did not apply" in " ".join(outcome.stages["quantized_weights"].notices)


@pytest.mark.slow
def test_a_gguf_release_is_continued_from_and_is_another_recipes_model(released_gguf):
    write_jsonl(released_gguf.data / "more.jsonl", MORE[:10])
    warm = GGUF_RELEASE | {"train.warm_start": {"replay": 1}, "quantize.scheme": "gguf_q4_k_m"}
    outcome = run_here(gated_recipe(released_gguf, warm))
    assert "quantized_weights" in built(outcome)
    assert outcome.stages["checkpoint"].metrics["warm_start"]["parent_release"] == 1
    assert "Q5_0" in " ".join(outcome.stages["quantized_weights"].notices)
    child = {"model.name": "release:tiny", "train.schedule.epochs": 1}
    assert "checkpoint" in built(
        run_here(gated_recipe(released_gguf, child, "child"), to="checkpoint")
    )
    assert live_release("tiny").number == 2


@pytest.mark.slow
def test_a_rerun_makes_the_same_file(released_gguf, capsys):
    code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
    assert (code, found["rerun"]["stages"]["quantized_weights"]) == (0, "same")


@pytest.mark.slow
def test_gc_takes_a_pruned_releases_file(released_gguf):
    for port in (9001, 9002, 9003):
        built(run_here(gated_recipe(released_gguf, GGUF_RELEASE | {"serve.port": port})))
    home = Home.from_environment()
    (pruned,) = collect_garbage(home, {"tiny": 1}, 0, dry_run=False).releases.values()
    held = {int(path.parts[-3]) for path in home.releases.glob("tiny/0*/model/model.gguf")}
    assert held == {1, 2, 3, 4} - {*pruned} != {1, 2, 3, 4}
