"""All that users' code can reach. Each thing is a line for the snapshot, and its name."""

import inspect
import json
import re
from dataclasses import fields
from pkgutil import resolve_name

import typer

import xtrain_dagster
from scripts.recipe_reference import SCHEMA, rows, variants
from tests.compatibility.shown import user_docs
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
        yield f"python {name}", name
        thing = getattr(xtrain_dagster, name)
        parameters = inspect.signature(thing).parameters if inspect.isfunction(thing) else {}
        for place, each in enumerate(parameters.values(), 1):
            how = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place}"
            # An argument that can be given by its place counts, whether or not its name is shown.
            yield f"python {name}: {how} {each.name}", each.name if how == "keyword" else name
    for field in fields(LiveRelease):
        yield f"python LiveRelease.{field.name}", field.name
    for name in xtrain_dagster.RecipeComponent.model_fields:
        yield f"component {name}", name
    for module, names in re.findall(r"^from (xtrain_dagster\S+) import (.+)", user_docs(), re.M):
        for name in names.split(", "):
            resolve_name(f"{module}:{name}")
            yield f"python {module}.{name}", name


def flags(command=None, words="xtrain"):
    command = command or typer.main.get_command(app)
    for parameter in command.params:
        for spelling in parameter.opts:
            if spelling.startswith("-"):
                yield f"command {words} {spelling}", spelling
    for name, inner in getattr(command, "commands", {}).items():
        yield f"command {words} {name}", name
        yield from flags(inner, f"{words} {name}")


def recipe_fields():
    """docs/recipe.md is written from the same schema, so it shows them all."""
    for section, node in SCHEMA["properties"].items():
        for name, default, allowed, _, kind in rows(variants(node)[0], f"{section}."):
            place = f"recipe {name}" + (f" of {kind}" if kind else "")
            field = name.rpartition(".")[2]
            yield f"{place}, default {default}", field
            yield from ((f"{place} takes {each}", field) for each in allowed.split("`")[1::2])


def dagster_names():
    definitions = build_definitions(read_catalog(recipes_folder()), Home.from_environment())
    repository = definitions.get_repository_def()
    graph = repository.asset_graph
    names = {
        "asset": [key.to_user_string() for key in graph.get_all_asset_keys()],
        "check": [key.to_user_string() for key in graph.asset_check_keys],
        "job": [job.name for job in definitions.jobs],
        "schedule": [each.name for each in repository.schedule_defs],
        "sensor": [each.name for each in definitions.sensors],
        "resource": definitions.resources,
        "launchpad": RunOptions.model_fields,
    }
    for kind in names:
        # The docs write `<recipe>` where the recipe's name stands.
        yield from ((f"{kind} {name}", re.sub("^(tiny|adhoc)/?", "", name)) for name in names[kind])


def routes(settings):
    document = build_app(settings, Guard(API_TOKEN)).openapi()
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route, re.sub("{.*}", "", path).rstrip("/").rpartition("/")[2]
            bodies = {"takes": operation.get("requestBody"), "gives": operation["responses"]["200"]}
            for verb, body in bodies.items():
                yield from ((f"{route} {verb} {key}", key) for key in _fields(body, schemas))


def _fields(node, schemas, prefix=""):
    """The dotted name of each field in a part of an OpenAPI document."""
    if isinstance(node, list):
        for each in node:
            yield from _fields(each, schemas, prefix)
    elif isinstance(node, dict) and "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        # A schema that holds itself is followed once.
        yield from _fields(schemas[name], {**schemas, name: None}, prefix)
    elif isinstance(node, dict) and "properties" in node:
        for name, inner in node["properties"].items():
            yield prefix + name
            yield from _fields(inner, schemas, f"{prefix}{name}.")
    elif isinstance(node, dict):
        yield from _fields([*node.values()], schemas, prefix)


def json_keys(capsys):
    """Needs the recipe `tiny`, with a release."""
    for command in WITH_JSON:
        printed = xtrain_json(capsys, *command.split())[1]
        for key in _keys(printed):
            yield f"json {command}: {key}", key.replace(".topics", "")  # the recipe's own suite
    listing = Home.from_environment().releases / "tiny" / "live" / "listing.json"
    yield from ((f"listing.json: {key}", key) for key in json.loads(listing.read_text()))


def _keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, prefix)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            if not (prefix + key).endswith(OPEN_ENDED):
                yield from _keys(inner, f"{prefix}{key}.")
