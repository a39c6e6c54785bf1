"""The Dagster code location: one group of assets for each recipe in the recipes folder."""

from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.recipe.catalog import read_catalog

defs = build_definitions(read_catalog(recipes_folder()), Home.from_environment())
