import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import dagster as dg
import pytest
import yaml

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


def test_only_a_component_leaves_out_a_file_called_defs_yaml(bench):
    recipe = bench.recipe()
    recipe.with_name("defs.yaml").write_bytes(recipe.read_bytes())
    assert {job.name for job in load_definitions().jobs} == {"defs_pipeline", "tiny_pipeline"}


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


def dg_project(folder, **components):
    """A `dg` project with one defs.yaml for each of `components`, and the asset `export`."""
    defs = folder / "src" / "shop" / "defs"
    for name, attributes in components.items():
        (defs / name).mkdir(parents=True)
        content = {"type": "xtrain_dagster.RecipeComponent", "attributes": attributes}
        (defs / name / "defs.yaml").write_text(yaml.safe_dump(content))
    (defs / "__init__.py").touch()
    (defs / "own.py").write_text("import dagster as dg\n\n@dg.asset\ndef export(): ...\n")
    (defs.parent / "__init__.py").touch()
    (defs.parent / "definitions.py").write_text(
        "from pathlib import Path\nimport dagster as dg\n\n"
        "defs = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)\n"
    )
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "shop"\nversion = "1"\n\n[tool.dg]\ndirectory_type = "project"\n\n'
        '[tool.dg.project]\nroot_module = "shop"\n'
    )
    return defs


@pytest.fixture
def load_shop(tmp_path, monkeypatch):
    def load():
        monkeypatch.syspath_prepend(tmp_path / "shop" / "src")
        return dg.load_from_defs_folder(path_within_project=tmp_path / "shop")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_two_components_share_the_resources_and_a_child_waits_for_its_parent(bench, load_shop):
    parent = bench.recipe()
    defs = dg_project(
        bench.folder / "shop", a={"path": str(parent), "after": ["export"]}, b={"path": "."}
    )
    child = yaml.safe_load(parent.read_text())
    child["model"]["name"] = "release:tiny"
    (defs / "b" / "child.yaml").write_text(yaml.safe_dump(child))
    definitions = load_shop()
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    edges = {(dep.asset_key.to_user_string(), s.group_name) for s in specs for dep in s.deps}
    assert {("export", "tiny"), ("tiny/published_listing", "child")} <= edges
    assert {spec.group_name for spec in specs} == {"default", "tiny", "child"}
    caretakers = {
        sensor.name: [job.name for job in sensor.jobs]
        for sensor in definitions.sensors
        if "caretaker" in sensor.name
    }
    assert caretakers == {"caretaker": ["tiny_pipeline"], "child_caretaker": ["child_pipeline"]}


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ("tyni.yaml", "defs/b/tyni.yaml does not exist"),
        (".", "defs/b holds no recipe"),
        ("../../../../../recipes", "2 components hold a recipe called tiny"),
    ],
)
def test_a_component_with_a_bad_path_is_refused(bench, load_shop, second, problem):
    dg_project(bench.folder / "shop", a={"path": str(bench.recipe())}, b={"path": second})
    with pytest.raises(Exception, match="defs") as caught:
        load_shop()
    assert problem in "".join(traceback.format_exception(caught.value))


@pytest.mark.services
def test_dg_checks_and_launches_a_project_from_the_built_wheel(bench, tmp_path):
    source, site, shop = tmp_path / "source", tmp_path / "site", tmp_path / "shop"
    for name in ("xtrain_dagster", "assets", "resources", "k8s"):
        shutil.copytree(Path(ROOT, name), source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", "dagster.yaml"):
        shutil.copy(Path(ROOT, name), source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", site, wheel], check=True)
    shipped = {
        str(Path(folder, name).relative_to(source))
        for folder, _, names in os.walk(source / "xtrain_dagster", followlinks=True)
        for name in names
        if name.endswith((".py", ".yaml", ".jinja", ".html"))
    }
    assert {"dagster.yaml", "workspace.yaml", "kustomization.yaml", "step.py", "gpu.py"} <= {
        Path(name).name for name in shipped
    }
    assert [name for name in shipped if not (site / name).is_file()] == []

    recipe = gated_recipe(bench)
    dg_project(shop, tiny={"path": f"../../../../../recipes/{recipe.name}", "after": ["export"]})
    (settings := tmp_path / "dagster-home").mkdir()
    (settings / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    (settings / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), str(shop / "src")]),
        "DAGSTER_HOME": str(settings),
        "DG_CLI_CONFIG": str(settings / "dg.toml"),
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
    }

    def output(program, *arguments):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, cwd=shop, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert str(site) in output("python", "-c", "import xtrain_dagster as x; print(x.__file__)")
    assert "xtrain_dagster.RecipeComponent" in output("dg", "list", "components", "--json")
    output("dg", "check", "defs")
    output("dg", "launch", "--job", "tiny_pipeline")
    assert live_release("tiny").number == 1
