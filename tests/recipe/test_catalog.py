import pytest

from tests.paths import ROOT
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.catalog import BrokenRecipe, find_recipe, read_catalog

VALID = "{meta: {project: p, run_name: r}, model: {name: m}, data: {hf_id: d}}"


def test_stems_become_legal_names_and_clashes_are_broken_alone(tmp_path):
    for name in ("qwen3-1.5b.yaml", "a-b.yaml", "a_b.yml", "adhoc.yaml", ".hidden.yaml"):
        (tmp_path / name).write_text(VALID)
    catalog = {recipe.name: recipe for recipe in read_catalog(tmp_path)}
    assert set(catalog) == {"qwen3_1_5b", "a_b", "adhoc"}
    assert "would both be called a_b" in catalog["a_b"].error
    assert "reserved" in catalog["adhoc"].error
    assert find_recipe("qwen3-1.5b", tmp_path) == catalog["qwen3_1_5b"].path


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    (tmp_path / "support.yaml").write_text(VALID)
    with pytest.raises(UsageError, match=r"suport: no such recipe file.*support"):
        find_recipe("suport", tmp_path)


def test_an_input_is_sought_beside_the_recipe_and_then_in_the_working_directory(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "r.yaml").write_text(VALID)
    for name in ("both", "recipes/both", "here"):
        (tmp_path / name).touch()
    (file,) = read_catalog(tmp_path / "recipes")
    assert file.resolve("both") == tmp_path / "recipes" / "both"
    assert file.resolve("here") == tmp_path / "here"


def test_every_shipped_recipe_is_valid():
    folders = {path.parent for path in (ROOT / "recipes").rglob("*.yaml")}
    recipes = [recipe for folder in folders for recipe in read_catalog(folder)]
    assert recipes
    assert [recipe.error for recipe in recipes if isinstance(recipe, BrokenRecipe)] == []
