"""A new recipe, made in memory, so that a refusal leaves nothing behind."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import jinja2
import yaml
from pydantic import JsonValue

from xtrain_dagster.apps.init.asked_models import asked_model, largest_for
from xtrain_dagster.apps.init.documents import look_at
from xtrain_dagster.apps.init.held_out import choose_test, questions_per_passage, rows_in_all
from xtrain_dagster.apps.init.offers import Offer, offers_for
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.preview import ModelFiles, Preview, open_model, preview
from xtrain_dagster.apps.init.privacy import choose_privacy, errors_without_values, redacted_survey
from xtrain_dagster.apps.init.scheme import choose_scheme_for
from xtrain_dagster.apps.init.settings import METHODS, SMALLEST, choose, model_for
from xtrain_dagster.apps.init.summary import findings_of, summary_of
from xtrain_dagster.apps.init.teaching import (
    as_answered,
    engage_judge,
    engage_teacher,
    rows_to_expect,
    teacher_notices,
)
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.json_schema import SCHEMA_FILE
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Model, Recipe
from xtrain_dagster.recipe.splits import parts_of
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.data.eval_sets.answers import THINK_END
from xtrain_dagster.stages.data.row import Row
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
    passage: str | None = None
    """One that the teacher will write questions on."""
    offers: tuple[Offer, ...] = ()


def draft_for_data(
    data: str, path: Path, options: InitOptions, device: Device, home: Home
) -> RecipeDraft:
    options.check()
    named_teacher, named_judge = _asked_models(options, path.parent)
    place, source = bare(data), _source(data, path.parent, options)
    with errors_without_values(place, options):
        found = look_at(_invocation_for(source, SMALLEST, device, home), place, options)
        test = choose_test(found, options, place)
    privacy = choose_privacy(found, options, has_labels=bool(test.labels))
    if privacy.is_on:
        found = redacted_survey(found)
        try:
            test = choose_test(found, options, place)
        except UsageError as error:
            raise UsageError(
                f"{error} That is so once data.redact has replaced its personal data. If the model "
                "needs the values, pass --no-redact."
            ) from None
    teacher = engage_teacher(named_teacher, found, test, device, place) if found.generate else None
    judge = engage_judge(named_judge, test) if named_judge else None
    chosen_teacher = bool(teacher and not named_teacher)
    model = options.model or model_for(device, options.method, below_own_teacher=chosen_teacher)
    invocation = _invocation_for(source, model, device, home)
    if source["source"] == "local" and not is_url(data):
        source["path"] = _relative(Path(data), path.parent)
    try:
        files = open_model(invocation)
    except XtrainError as error:
        files, seen = None, Preview(problem=f"No row is shown, for want of the model. {error}")
    switches = _switches(model, files, found.rows)
    if files:
        shown = [*map(as_answered, found.waiting), *found.rows] if teacher else found.rows
        seen = preview(shown, files, Model(name=model, chat_template_kwargs=switches))
    if options.model:
        model = _model_name(model, path.parent)
    method, left = options.method or METHODS[found.kind], rows_in_all(found) - test.rows
    context = files.context if files else None
    width = (files.config.get("hidden_size") or files.config.get("n_embd")) if files else None
    rows, facts = rows_to_expect(found, test), found.generate == "questions"
    settings = choose(rows, left, method, model, device, seen.longest, context, width, facts=facts)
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
        privacy=privacy,
        scheme=scheme,
        teacher=teacher,
        chosen_teacher=chosen_teacher,
        judge=judge,
        rubric=options.rubric,
        questions=questions_per_passage(found),
    )
    offers = offers_for(found, test, data, options, largest_for(device))
    findings = findings_of(found, test, teacher, judge) | {
        "row": [each.model_dump() for each in seen.sequences],
        "redact": privacy.is_on,
        "personal_data": privacy.seen,
        "model": model,
        "method": method,
        "steps": settings.steps,
        "offers": [asdict(each) for each in offers],
    }
    training = f"{method} on {model}, about {settings.steps:,} steps on {device.name}"
    notices = [*found.notices, *privacy.notices(), *filter(None, (seen.problem, scheme.advice))]
    if teacher:
        notices += teacher_notices(teacher, found, test, chosen=chosen_teacher)
    if judge:
        notices += judge.sending("the test and the models' answers", "eval.judge")
    return RecipeDraft(
        recipe=text,
        findings=findings,
        summary=summary_of(found, training, test, teacher, judge, privacy),
        notices=tuple(notices),
        row=seen.sequences,
        passage=found.waiting[0].text if facts else None,
        offers=tuple(offers),
    )


def _asked_models(options: InitOptions, folder: Path) -> list[AskedModel | None]:
    """The teacher and the judge, where they were named."""
    found: list[AskedModel | None] = []
    for role, model, url, key in (
        ("teacher", options.teacher, options.teacher_url, options.teacher_key_env),
        ("judge", options.judge, options.judge_url, options.judge_key_env),
    ):
        named = asked_model(role, model, url, key) if model or url or key else None
        if named and not named.url:
            named = AskedModel(model=_model_name(named.model, folder))
        found.append(named)
    return found


def _model_name(given: str, folder: Path) -> str:
    return _relative(Path(given), folder) if Path(given).expanduser().is_dir() else given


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
