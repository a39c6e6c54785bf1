"""The asset of a recipe's `predict` section."""

import json
import shutil

import dagster as dg
import pytest

from tests.product import TEST, gated_recipe, run_here
from tests.tiny import write_jsonl
from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.summary import print_summary
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.recipe.load import load_recipe

PREDICT = {"predict": {"path": "new.jsonl", "output": "out.jsonl"}, "automation.settle_seconds": 0}
KEY = dg.AssetKey(["tiny", "predictions"])


def definitions(recipe):
    return build_definitions([load_recipe(recipe)], Home.from_environment(), adhoc=False)


def test_only_a_recipe_with_the_section_has_the_asset(bench):
    assert KEY not in definitions(bench.recipe()).resolve_all_asset_keys()
    graph = definitions(bench.recipe(PREDICT)).resolve_asset_graph()
    assert graph.get(KEY).parent_keys == {dg.AssetKey(["tiny", "published_listing"])}


def test_an_unknown_format_is_refused_with_the_recipe(bench):
    with pytest.raises(UsageError, match=r"predict\.output: the suffix names no format"):
        load_recipe(bench.recipe({"predict": {"path": "new.jsonl", "output": "out.xls"}}))


def test_the_sensor_asks_and_the_asset_predicts_only_after_a_change(released):
    defs, instance = definitions(gated_recipe(released, PREDICT)), dg.DagsterInstance.ephemeral()
    source, out = released.data.with_name("new.jsonl"), released.data.with_name("out.jsonl")

    def is_asked():
        sensor = defs.resolve_sensor_def("tiny_on_new_input")
        store = {"store": defs.resources["store"]}
        with dg.build_sensor_context(instance, definitions=defs, resources=store) as context:
            return bool(sensor.evaluate_tick(context).run_requests)

    def status():
        result = defs.resolve_job_def("tiny_predictions").execute_in_process(instance=instance)
        (event,) = result.asset_materializations_for_node("tiny__predictions")
        return event.metadata["status"].value, event.metadata["rows"].value

    assert not is_asked()
    write_jsonl(source, TEST[:2])
    assert (is_asked(), status(), is_asked()) == (True, ("built", 2), False)
    out.write_text("corrected")
    write_jsonl(source, TEST[:2])
    assert (status(), out.read_text()) == (("reused", 2), "corrected")
    write_jsonl(source, TEST[:3])
    assert (is_asked(), status()) == (True, ("built", 3))
    assert [each.read_text() for each in out.parent.glob("changed-*-out.jsonl")] == ["corrected"]


def test_a_failed_prediction_leaves_the_run_of_the_recipe_good(released):
    outcome = run_here(gated_recipe(released, PREDICT))
    assert (outcome.exit_code, outcome.stages["predictions"].status) == (1, "failed")
    assert "The release stands" in outcome.error
    assert Attempts(Home.from_environment(), "tiny").last(whole=True).succeeded


@pytest.mark.slow
def test_a_run_predicts_for_a_recipe_outside_the_recipes_folder(released, capsys):
    gated_recipe(released, PREDICT)
    folder = shutil.move(released.data.parent, released.folder / "elsewhere")
    write_jsonl(folder / "new.jsonl", TEST[:1])
    outcome = run_here(folder / "tiny.yaml")
    assert outcome.stages["predictions"].metrics == {"release": 1, "rows": 1, "failed": 0}
    assert json.loads((folder / "out.jsonl").read_text())["prompt"] == TEST[0]["prompt"]
    print_summary(outcome)
    assert str(folder / "out.jsonl") in capsys.readouterr().out
