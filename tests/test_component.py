import json
from pathlib import Path

import dagster as dg
import pytest

from tests.product import STAGES, gated_recipe
from xtrain_dagster import live_release, load_definitions
from xtrain_dagster.base.errors import UsageError

ROOT = str(Path(__file__).parents[1])


@dg.asset
def export() -> None: ...


@dg.asset(deps=[dg.AssetKey(["tiny", "published_listing"])])
def announcement() -> dg.MaterializeResult:
    release = live_release("tiny")
    config = json.loads((release.folder / "model" / "config.json").read_text())
    return dg.MaterializeResult(metadata={"said": f"{config['model_type']} {release.number}"})


def project():
    own = dg.Definitions(
        assets=[export, announcement],
        jobs=[dg.define_asset_job("everything")],
        executor=dg.multiprocess_executor,
    )
    return dg.Definitions.merge(own, load_definitions(after={"tiny": "export"}))


def everything():
    return project().resolve_job_def("everything")


def said(result):
    (event,) = result.asset_materializations_for_node("announcement")
    return event.metadata["said"].value


def test_a_project_of_ones_own_runs_before_and_after_a_recipe(released):
    dg.Definitions.validate_loadable(project())
    result = everything().execute_in_process()
    order = [event.asset_key.path[-1] for event in result.get_asset_materialization_events()]
    assert (order[0], set(order[1:-1]), order[-1]) == ("export", set(STAGES), "announcement")
    assert said(result) == "llama 1"


def test_a_recipes_job_keeps_to_one_process_and_the_projects_executor_is_its_own(bench):
    bench.recipe()
    assert project().resolve_job_def("tiny_pipeline").executor_def.name == "in_process"
    assert everything().executor_def.name == "multiprocess"


def test_a_wrong_name_is_refused(bench):
    with pytest.raises(UsageError, match="holds no recipe"):
        load_definitions()
    bench.recipe()
    with pytest.raises(UsageError, match="no recipe called tyni"):
        load_definitions(after={"tyni": ["export"]})
    with pytest.raises(UsageError, match="no release yet"):
        live_release("tiny")


@pytest.mark.slow
def test_a_process_for_each_step_reaches_a_release_too(bench):
    from xtrain_dagster.base.home import Home
    from xtrain_dagster.pipeline.automation.attempt import Attempts

    gated_recipe(bench)
    with dg.instance_for_test() as instance:
        job = dg.build_reconstructable_job(
            "tests.test_component", "everything", reconstructor_working_directory=ROOT
        )
        assert dg.execute_job(job, instance).success
    assert live_release("tiny").number == 1
    assert Attempts(Home.from_environment(), "tiny").last(whole=False).ending == "released"
