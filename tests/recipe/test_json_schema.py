import pytest
import yaml
from jsonschema_rs import Draft202012Validator, meta

from tests.paths import ROOT
from xtrain_dagster.cli.main import main
from xtrain_dagster.recipe.catalog import recipe_paths
from xtrain_dagster.recipe.json_schema import SCHEMA_FILE, json_schema
from xtrain_dagster.recipe.load import load_recipe

RECIPES = ROOT / "recipes"
VALIDATOR = Draft202012Validator(json_schema())


def problems(path):
    return [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(path.read_text()))]


def test_the_shipped_schema_is_the_one_that_the_command_prints(capsys):
    meta.validate(json_schema())
    assert main(["schema"]) == 0
    assert capsys.readouterr().out == (RECIPES / SCHEMA_FILE).read_text(), "run: make docs"


@pytest.mark.parametrize("path", recipe_paths(RECIPES), ids=lambda path: path.stem)
def test_every_shipped_recipe_passes_check_and_the_schema(path):
    assert main(["check", str(path)]) == 0
    assert problems(path) == []


def test_an_editor_accepts_the_short_forms_that_loading_does(bench):
    path = bench.recipe(
        {
            "data.dedupe": {"minhash": True, "semdedup": False},
            "data.columns": {"input": 0, "output": 1},
            "data.mix": [{"path": "more.jsonl"}],
            "train.method": {"kind": "grpo", "rewards": ["json_valid", {"name": "regex"}]},
            "train.warm_start": True,
            "telemetry.exporters": ["tensorboard", {"kind": "mlflow"}],
            "train.env": {"NCCL_MIN_NCHANNELS": 112},
        }
    )
    load_recipe(path)
    assert (
        problems(path)
        == problems(bench.recipe({"train.method": {"r": 8}, "telemetry.exporters": "wandb"}))
        == []
    )


@pytest.mark.parametrize(
    "change",
    [
        {"train.optimiser.lr": 0.1},
        {"train.optimizer.lr": -1},
        {"train.method": {"kind": "full", "r": 8}},
        {"quantize.scheme": "fp4"},
    ],
)
def test_an_editor_marks_a_mistake(bench, change):
    assert problems(bench.recipe(change))
