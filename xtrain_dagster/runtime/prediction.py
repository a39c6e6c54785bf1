"""`predict`, on this machine's best device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.core.stage import Reporter, Result, Silence
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.predict.predicted import Predicted, Request
from xtrain_dagster.pipeline.predict.run import Lease, run_prediction
from xtrain_dagster.pipeline.predict.standing import StandingRequest
from xtrain_dagster.recipe.catalog import find_recipe, name_of
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.predict import why_no_format
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.pool import serving_on
from xtrain_dagster.stages.data.sources.urls import is_url
from xtrain_dagster.store.entry import Output


def predict(
    recipe: str | Path,
    file: str | Path,
    output: str | Path,
    *,
    release: int | None = None,
    input_column: str | None = None,
    split: str | None = None,
    max_new_tokens: int | None = None,
    wait_minutes: float = 360,
    reporter: Reporter | None = None,
) -> Predicted:
    """Write each row of `file` to `output`, with the answer of a release: by default the live one.

    A row that fails is marked and counted. What cannot work at all raises UsageError before the
    model loads. Called again after an interruption, it goes on where it stopped.
    """
    if problem := why_no_format(str(output)):
        raise UsageError(f"{output}: {problem}.")
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UsageError("max_new_tokens must be at least 1.")
    request = Request(
        path=str(file) if is_url(str(file)) else str(Path(file).expanduser().absolute()),
        output=Path(output).expanduser().absolute(),
        release=release,
        input_column=input_column,
        split=split,
        max_new_tokens=max_new_tokens,
    )
    unread, reporter = _unread_recipe(str(recipe)), reporter or Silence()
    return run_prediction(unread, request, _lease(unread, wait_minutes, reporter), reporter)


def predict_section(file: RecipeFile, reporter: Reporter) -> Result:
    """What the recipe's `predict` section asks for, unless the output has it already."""
    standing = StandingRequest(file, Home.from_environment())
    predicted = earlier = standing.done()
    if predicted is None:
        standing.remember(predicted := _predict_unattended(file, standing, reporter))
    counts = predicted.model_dump(include={"release", "rows", "failed"})
    notices = (*predicted.notices, *([predicted.headline()] if predicted.failed else []))
    output = Output(identity=standing.key, metrics=counts, notices=notices)
    return Result("reused" if earlier else "built", output, predicted.output)


def _predict_unattended(
    file: RecipeFile, standing: StandingRequest, reporter: Reporter
) -> Predicted:
    """An error may quote a row, and Dagster's history keeps it."""
    lease = _lease(file, file.recipe.hardware.wait_minutes, reporter)
    redaction = pin_redaction(file, home := Home.from_environment())
    redacted = Redactor(redaction, home).text if redaction else str
    try:
        predicted = run_prediction(file, standing.request, lease, reporter, standing.keep_changed)
    except UsageError as error:
        raise UsageError(redacted(str(error))) from None
    first_error = predicted.first_error and redacted(predicted.first_error)
    return predicted.model_copy(update={"first_error": first_error})


def _lease(file: RecipeFile, wait_minutes: float, reporter: Reporter) -> Lease:
    return partial(_leased, f"xtrain predict {file.name}", wait_minutes, reporter)


@contextmanager
def _leased(purpose: str, minutes: float, reporter: Reporter) -> Iterator[Device]:
    device = detection.best_device()
    with serving_on(device, 1, purpose, minutes, reporter.log):
        yield device


def _unread_recipe(recipe: str) -> RecipeFile:
    """Only its name and place count, so a release answers though its recipe be broken or gone."""
    home, name = Home.from_environment(), name_of(Path(recipe))
    try:
        path = find_recipe(recipe, recipes_folder())
    except UsageError:
        if not Registry.of(home, name).root.is_dir():
            raise
        path = home.noted_path(name) or recipes_folder() / recipe
    return RecipeFile.model_construct(name=name, path=path.absolute())
