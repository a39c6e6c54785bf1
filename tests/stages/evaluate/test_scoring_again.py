"""When what a model has replied before must not stand for it."""

from importlib.metadata import version

import pytest

from tests.product import GATED, TEST, TRAIN, gated_recipe, run_here
from tests.tiny import write_jsonl
from xtrain_dagster.stages.asking import in_process
from xtrain_dagster.stages.bundle import stages as bundle
from xtrain_dagster.stages.evaluate import pins, scorer
from xtrain_dagster.stages.quantize import stages as quantize


@pytest.fixture
def loaded(monkeypatch):
    """The names of the models that scoring loads."""
    names, load = [], in_process.load_model

    def noting(weights, dtype):
        names.append(weights.name)
        return load(weights, dtype)

    monkeypatch.setattr(in_process, "load_model", noting)
    return names


def test_force_and_an_upgrade_ask_the_model_again(bench, loaded, monkeypatch):
    write_jsonl(bench.data / "rows.jsonl", TRAIN)
    recipe = bench.recipe(GATED)

    def loads(items, **options):
        write_jsonl(bench.data.parent / "test.jsonl", items)
        loaded.clear()
        assert run_here(recipe, to="baseline_report", **options).ok
        return len(loaded)

    same = [row | {"completion": "tool"} for row in TEST]  # So the cap on answers stays.
    assert loads(same[:22]) == 1
    assert loads(same[:21]) == 0
    assert loads(same[:21], force=["baseline_report"]) == 1
    monkeypatch.setattr(scorer, "version", lambda name: f"{version(name)}.1")
    assert loads(same[:20]) == 1


def test_a_merge_in_another_type_is_scored_apart_and_released(released, loaded, monkeypatch):
    for module in (pins, quantize, bundle):
        monkeypatch.setattr(module, "scoring_dtype", lambda _: "bfloat16")
    outcome = run_here(gated_recipe(released, {"eval.regression.release_threshold_pct": -30}))
    assert outcome.stages["checkpoint"].status == "reused"
    assert {"checkpoint", "release 1"} <= {*loaded}
    assert outcome.stages["published_listing"].metrics["release"] == 2
