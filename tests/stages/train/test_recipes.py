from tests.paths import ROOT
from xtrain_dagster.recipe.catalog import recipe_paths
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.train.objectives.objective import OBJECTIVES

RECIPES = ROOT / "recipes"


def test_every_method_has_a_recipe_whose_data_is_beside_it():
    files = {path.stem: load_recipe(path) for path in recipe_paths(RECIPES)}
    for kind in OBJECTIVES:
        recipe = files[f"method-{kind}"].recipe
        assert recipe.train.method.kind == kind
        assert (RECIPES / recipe.data.path).exists()
    parents = {file.recipe.model.name.partition("release:")[2] for file in files.values()} - {""}
    assert {"method-lora"} <= parents <= files.keys()
