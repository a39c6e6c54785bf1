import subprocess
import sys

import dagster as dg
import pytest

from tests.product import STAGES
from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import read_catalog


def definitions():
    defs = build_definitions(read_catalog(recipes_folder()), Home.from_environment())
    dg.Definitions.validate_loadable(defs)
    return defs


def specs(group="tiny"):
    return {
        s.key.path[1]: s for s in definitions().resolve_all_asset_specs() if s.group_name == group
    }


def test_loading_the_definitions_imports_no_heavy_library(bench):
    bench.recipe()
    script = "import sys, xtrain_dagster.definitions; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "datasets", "lm_eval", "pyarrow"} & set(loaded)


def test_a_broken_recipe_shows_its_error_and_the_others_work(bench):
    bench.recipe()
    bench.recipe({"hardware.gpus": 4}, name="bad")
    bench.recipe({"automation.cron": "0 0 0 * * *"}, name="seconds")
    assert set(specs()) == set(STAGES)
    assert "4 GPUs are refused" in specs("bad")["broken_recipe"].description
    assert set(specs("seconds")) == {"broken_recipe"}


@pytest.mark.parametrize(
    ("change", "first_stale"),
    [
        ({"serve.port": 9000}, "serving_bundle"),
        ({"train.optimizer.lr": 0.5}, "checkpoint"),
        ({"data.path": "other"}, "source_rows"),
    ],
)
def test_an_edit_makes_its_stage_stale_and_all_that_follow_from_it(bench, change, first_stale):
    bench.recipe()
    before = specs()
    bench.recipe(change)
    stale = {
        name for name, spec in specs().items() if spec.code_version != before[name].code_version
    }
    expected = {first_stale}
    for name in STAGES:
        if any(dep.asset_key.path[1] in expected for dep in before[name].deps):
            expected.add(name)
    assert stale == expected


def test_a_chained_recipe_depends_on_its_parents_release_and_a_circle_still_loads(bench):
    bench.recipe(name="sft")
    bench.recipe({"model.name": "release:sft"}, name="dpo")
    bench.recipe({"model.name": "release:b"}, name="a")
    bench.recipe({"model.name": "release:a"}, name="b")
    (parent,) = specs("dpo")["source_rows"].deps
    assert parent.asset_key.path == ["sft", "published_listing"]
    assert not specs("a")["source_rows"].deps


def test_a_recipe_comes_after_its_teacher_and_its_judge_unless_they_are_endpoints(bench):
    bench.recipe(name="big")
    bench.recipe(name="wise")
    judged = {"eval.suites": [{"name": "a", "path": "a.jsonl", "metric": "judge"}]}
    taught = {"data.generate": "answers", "teacher": "release:big"}
    bench.recipe(taught | judged | {"eval.judge": "release:wise"})
    remote = {"url": "http://127.0.0.1:9/v1", "model": "release:big"}
    bench.recipe(taught | {"teacher": remote}, name="remote")
    own = specs()
    parents = {dep.asset_key.to_user_string() for dep in own["written_rows"].deps}
    assert parents == {"big/published_listing", "wise/published_listing"}
    assert [dep.asset_key.path for dep in own["source_rows"].deps] == [["tiny", "written_rows"]]
    assert not specs("remote")["written_rows"].deps


def test_the_switches_say_how_the_schedule_and_sensor_start(bench):
    bench.recipe({"automation": {"nightly": True, "cron": "30 3 * * 1", "timezone": "Asia/Tokyo"}})
    defs = definitions()
    schedule = defs.resolve_schedule_def("tiny_nightly")
    assert (schedule.cron_schedule, schedule.execution_timezone) == ("30 3 * * 1", "Asia/Tokyo")
    assert schedule.default_status.value == "RUNNING"
    assert defs.resolve_sensor_def("tiny_on_new_data").default_status.value == "STOPPED"
