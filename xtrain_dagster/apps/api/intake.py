"""Accepting a submission: check all that can be known now, and put the job on disk."""

from collections.abc import Mapping
from datetime import UTC, datetime

from xtrain_dagster.apps.api import logs
from xtrain_dagster.apps.api.classic import ClassicDpo, ClassicSft
from xtrain_dagster.apps.api.exporters import choose_exporters
from xtrain_dagster.apps.api.jobs import ApiJob, Download, JobFolder, Jobs
from xtrain_dagster.apps.api.models import find_model
from xtrain_dagster.apps.api.recipes import fitted, recipe_for, search_in
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.training_request import TrainingRequest
from xtrain_dagster.apps.api.v1 import V1Dpo, V1Sft
from xtrain_dagster.apps.sweeps.sweep import write_recipe
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.telemetry.requirements import check_exporters

Request = ClassicSft | ClassicDpo | V1Sft | V1Dpo
PATHS = {"train": "data.path", "validation": "data.eval_path"}
HELD_OUT = 0.1
MOST_IGNORED = 200


def accept(request: Request, settings: ApiSettings) -> None:
    """Once this returns, the job survives a kill."""
    jobs = Jobs(settings.home)
    digest = hash_value([type(request).__name__, request.model_dump()])
    if jobs.has(request.job_uuid, digest):
        return
    folder, order = jobs.folder(request.job_uuid), request.order(settings)
    start = find_model(order.model, order.model_field, settings)
    order.ignored |= dict.fromkeys(request.unknown_keys(), "the API has no such field")
    choose_exporters(request.logger_config or {}, order, folder.artifacts / "telemetry", settings)
    search = search_in(request.hyperparam_search_config or {}, order)
    _choose_validation(order, required=search is not None, defaults=settings.defaults)
    _place(order, folder, start.name)
    content, recipe = recipe_for(order, settings.defaults)
    check_exporters(recipe.telemetry)
    validates = recipe.train.is_supervised and (recipe.data.eval_path or recipe.data.eval_split)
    job = ApiJob(
        job_uuid=request.job_uuid,
        request=digest,
        scheduled_at=datetime.now(UTC),
        to="eval_report" if validates or recipe.eval.task_names else "checkpoint",
        base_model=start.name,
        parent=start.parent,
        downloads=tuple(
            Download(field=field, url=source.url, name=role + source.suffix)
            for role, (field, source) in order.sources.items()
            if source.url
        ),
        search=fitted(search, content),
        ignored=dict(sorted(order.ignored.items())[:MOST_IGNORED]),
        notices=tuple(order.notices),
    )
    with jobs.admitting(job, settings.max_queue) as draft:
        write_recipe(draft / folder.recipe.name, content)
        for role, (_, source) in order.sources.items():
            source.put(draft / (role + source.suffix))
        ignored = [f"{name} is ignored: {why}." for name, why in job.ignored.items()]
        logs.say(draft, f"Accepted, as adhoc/{folder.name}.", *ignored, *job.notices)


def _choose_validation(
    order: TrainingRequest, *, required: bool, defaults: Mapping[str, str]
) -> None:
    field, source = order.sources.get("validation", ("", None))
    if source == order.sources["train"][1]:
        # Every training row would be dropped, for giving a validation row away.
        del order.sources["validation"]
        why = f"{field} names the training data"
    elif source is None and required:
        why = "a search ranks its trials on validation data"
    else:
        return
    if "data.eval_split" not in defaults:
        order.values["data.eval_split"] = HELD_OUT
    order.notices.append(f"Some of the training rows are held out for validation, because {why}.")


def _place(order: TrainingRequest, folder: JobFolder, model: str) -> None:
    """All that the server decides."""
    for role, (_, source) in order.sources.items():
        order.values[PATHS[role]] = str(source.path or folder.path / (role + source.suffix))
    order.values |= {
        "meta.run_name": folder.name,
        "model.name": model,
        "autotune.plan_path": str(folder.path / "plan.json"),
        "receipt.output": str(folder.path / "receipt.json"),
        "publish.enabled": False,
    }
    if order.values["train.method.kind"] != "dpo":
        # A job releases nothing, so a worse model is a result to report and not a failure.
        order.values["eval.regression.per_task.validation_loss"] = "report_only"
