"""A new recipe, made in memory, so that a refusal leaves nothing behind."""

import os
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml
from pydantic import JsonValue

from xtrain_dagster.apps.init.held_out import choose_test
from xtrain_dagster.apps.init.preview import ModelFiles, Preview, open_model, preview
from xtrain_dagster.apps.init.scheme import choose_scheme_for
from xtrain_dagster.apps.init.settings import METHODS, choose, model_for
from xtrain_dagster.apps.init.summary import summary_of
from xtrain_dagster.apps.init.survey import Columns, survey
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.json_schema import SCHEMA_FILE
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Model, Recipe
from xtrain_dagster.recipe.splits import parts_of
from xtrain_dagster.stages.data.eval_sets.answers import THINK_END
from xtrain_dagster.stages.data.kinds import METHODS as KINDS
from xtrain_dagster.stages.data.row import Kind, Row
from xtrain_dagster.stages.data.sources.urls import bare, is_url
from xtrain_dagster.stages.data.tokens.view import Shown
from xtrain_dagster.store.store import Store

HUB = "hf:"


@dataclass(frozen=True)
class RecipeDraft:
    recipe: str
    findings: dict[str, object]
    summary: str
    notices: tuple[str, ...]
    row: tuple[Shown, ...] = ()
    """One row, as the model will see it."""


@dataclass(frozen=True)
class InitOptions:
    """What the user has decided already."""

    model: str | None = None
    method: str | None = None
    input: str | None = None
    output: str | None = None
    split: str | None = None
    hf_config: str | None = None


def draft_for_data(
    data: str, path: Path, options: InitOptions, device: Device, home: Home
) -> RecipeDraft:
    kind = _kind_of(options.method) if options.method else None
    model = options.model or model_for(device, options.method)
    source = _source(data, path.parent, options)
    invocation = _invocation_for(source, model, device, home)
    found = survey(invocation, bare(data), kind, _named(options, kind))
    if source["source"] == "local" and not is_url(data):
        source["path"] = _relative(Path(data), path.parent)
    test = choose_test(found.rows, found.total, bare(data))
    try:
        files = open_model(invocation)
    except XtrainError as error:
        files, seen = None, Preview(problem=f"No row is shown, for want of the model. {error}")
    switches = _switches(model, files, found.rows)
    if files:
        seen = preview(found.rows, files, Model(name=model, chat_template_kwargs=switches))
    if options.model and Path(model).expanduser().is_dir():
        model = _relative(Path(model), path.parent)
    method, left = options.method or METHODS[found.kind], found.total - test.rows
    context = files.context if files else None
    width = (files.config.get("hidden_size") or files.config.get("n_embd")) if files else None
    settings = choose(found.rows, left, method, model, device, seen.longest, context, width)
    scheme = choose_scheme_for(device, files, invocation.store, seen)
    text = _template().render(
        schema=SCHEMA_FILE,
        name=path.stem,
        source=source,
        survey=found,
        model=model,
        method=method,
        settings=settings,
        chosen_model=not options.model,
        thinks=bool(switches),
        on_gpu=device.torch_name == "cuda",
        test=test,
        scheme=scheme,
    )
    findings: dict[str, object] = {
        "rows": found.total,
        "kind": found.kind,
        "columns": found.columns,
        "files": found.files,
        "file_types": found.file_types,
        "formats": found.formats,
        "used": found.used,
        "left_out": found.left_out,
        "id_column": found.id_column,
        "dropped": found.dropped,
        "row": [each.model_dump() for each in seen.sequences],
        "model": model,
        "method": method,
        "steps": settings.steps,
        "test_rows": test.rows,
        "metric": test.metric,
    }
    summary = summary_of(
        found,
        f"{method} on {model}, about {settings.steps:,} steps on {device.name}",
        f"{test.metric} on {100 * test.share:g}% of the rows, about {test.rows:,} today",
    )
    notices = (*found.notices, *filter(None, (seen.problem, scheme.advice)))
    return RecipeDraft(text, findings, summary, notices, seen.sequences)


def _switches(model: str, files: ModelFiles | None, rows: list[Row]) -> dict[str, JsonValue]:
    """Turns a model's thinking off, unless the rows show some."""
    turns = [turn for row in rows for turn in (*row.messages, *row.chosen, *row.rejected)]
    if any("reasoning_content" in turn or THINK_END in turn["content"] for turn in turns):
        return {}
    if files:
        has_switch = "enable_thinking" in str(files.tokenizer.chat_template)
    else:
        has_switch = "qwen3" in model.lower()
    return {"enable_thinking": False} if has_switch else {}


def _kind_of(method: str) -> Kind:
    for kind, methods in KINDS.items():
        if method in methods:
            return kind
    known = ", ".join(name for methods in KINDS.values() for name in methods)
    raise UsageError(f"--method {method}: the methods are {known}.")


def _named(options: InitOptions, kind: Kind | None) -> Columns:
    if options.input and options.output and kind != "text":
        return {"input": options.input, "output": options.output}
    if options.input and not options.output and kind == "text":
        return {"text": options.input}
    if options.input or options.output:
        raise UsageError("Give --input and --output together, or --input alone with --method cpt.")
    return {}


def _source(data: str, folder: Path, options: InitOptions) -> dict[str, str]:
    part = {name: given for name in ("hf_config", "split") if (given := getattr(options, name))}
    try:
        parts_of(options.split or "train")
    except ValueError as error:
        raise UsageError(f"--split: {error}") from None
    if data.startswith(HUB) and not is_url(data) and data != HUB:
        return {"source": "hf", "hf_id": data.removeprefix(HUB), **part}
    if part:
        raise UsageError(f"--split and --hf-config are for a Hub data set, as in {HUB}OWNER/NAME.")
    if not is_url(data) and folder.is_relative_to(Path(data).expanduser().resolve()):
        raise UsageError(
            f"{data} holds the recipes folder, whose files would be read as data. Move the data "
            "into a folder of its own, or name its files, as in '*.csv'."
        )
    return {"source": "local", "path": data}


def _invocation_for(source: dict[str, str], model: str, device: Device, home: Home) -> Invocation:
    """Enough of a recipe to read the data with, as if it lay in the working directory."""
    meta = {"project": "new", "run_name": "new"}
    recipe = Recipe.model_validate({"meta": meta, "model": {"name": model}, "data": source})
    file = RecipeFile(name="new", path=Path.cwd() / "new.yaml", sha256="", recipe=recipe)
    home.make_private()
    return Invocation(file, home, Store(home.store), device)


def _relative(path: Path, folder: Path) -> str:
    """Relative within the working directory, so that the project can be moved or checked in."""
    whole, here = Path(os.path.abspath(path.expanduser())), Path.cwd()
    together = whole.is_relative_to(here) and folder.is_relative_to(here)
    return os.path.relpath(whole, folder) if together else str(whole)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["value"] = _as_yaml
    return environment.from_string(Path(__file__).with_name("recipe.yaml.jinja").read_text("utf-8"))


def _as_yaml(value: object) -> str:
    """On one line, quoted where it has to be."""
    dumped = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30)
    if dumped.count("\n") > 1:
        dumped = yaml.safe_dump([value], default_flow_style=True, default_style='"', width=2**30)
    return dumped.removeprefix("[").removesuffix("]\n")
