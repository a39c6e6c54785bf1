"""All that users' code may rely on, one line for each thing."""

import inspect
import json
from dataclasses import fields

import typer

import xtrain_dagster
from scripts.recipe_reference import SCHEMA, rows, variants
from tests.product import xtrain_json
from xtrain_dagster.apps.api.app import build_app
from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.cli.main import app
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_TOKEN
from xtrain_dagster.recipe.catalog import read_catalog
from xtrain_dagster.releases.live import LiveRelease
from xtrain_dagster.resources.run_options import RunOptions

WITH_JSON = [
    "run tiny",
    "plan tiny",
    "status",
    "doctor tiny",
    "releases tiny",
    "verify tiny",
    "gc --dry-run",
    "backend list",
    "init recipes/data",
    "run missing",
]
# Their keys are the user's own names, or depend on the data or the machine.
OPEN_ENDED = (
    ".dropped",
    "peak_memory_bytes",
    "receipt.files",
    "receipt.measured",
    "receipt.not_measured",
    "receipt.recipe",
    "receipt.recipe_as_written",
    "receipt.stages",
    ".seconds",
)


def python_names():
    for name in xtrain_dagster.__all__:
        yield f"python {name}"
        thing = getattr(xtrain_dagster, name)
        parameters = inspect.signature(thing).parameters.values() if callable(thing) else ()
        for place, each in enumerate(parameters):
            how = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place + 1}"
            yield f"python {name}: {how} {each.name}"
    yield from (f"python LiveRelease.{field.name}" for field in fields(LiveRelease))


def flags(command=None, words="xtrain"):
    command = command or typer.main.get_command(app)
    for parameter in command.params:
        yield from (f"command {words} {spelling}" for spelling in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield f"command {words} {name}"
        yield from flags(inner, f"{words} {name}")


def recipe_fields():
    for section, node in SCHEMA["properties"].items():
        for name, default, allowed, _, kind in rows(variants(node)[0], f"{section}."):
            place = f"recipe {name}" + (f" of {kind}" if kind else "")
            yield f"{place}, default {default}"
            yield from (f"{place} takes {each}" for each in allowed.split("`")[1::2])


def dagster_names():
    definitions = build_definitions(read_catalog(recipes_folder()), Home.from_environment())
    repository = definitions.get_repository_def()
    graph = repository.asset_graph
    yield from (f"asset {key.to_user_string()}" for key in graph.get_all_asset_keys())
    yield from (f"check {key.to_user_string()}" for key in graph.asset_check_keys)
    yield from (f"job {job.name}" for job in definitions.jobs)
    yield from (f"schedule {each.name}" for each in repository.schedule_defs)
    yield from (f"sensor {each.name}" for each in definitions.sensors)
    yield from (f"resource {name}" for name in definitions.resources)
    yield from (f"launchpad {name}" for name in RunOptions.model_fields)


def routes(settings):
    document = build_app(settings, Guard(API_TOKEN)).openapi()
    for path, methods in document["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for name, schema in document["components"]["schemas"].items():
        name = name.rpartition("__")[2]
        yield from (f"api {name}.{field}" for field in schema.get("properties", ()))


def json_keys(capsys):
    """Needs the recipe `tiny`, with a release."""
    for command in WITH_JSON:
        printed = xtrain_json(capsys, *command.split())[1]
        yield from (f"json {command}: {key}" for key in _keys(printed))
    listing = Home.from_environment().releases / "tiny" / "live" / "listing.json"
    yield from (f"listing.json: {key}" for key in json.loads(listing.read_text()))


def _keys(value, prefix=""):
    for each in value if isinstance(value, list) else ():
        yield from _keys(each, prefix)
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        if not (prefix + key).endswith(OPEN_ENDED):
            yield from _keys(inner, f"{prefix}{key}.")
