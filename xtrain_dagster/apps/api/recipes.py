"""The recipe of a job: the API's defaults, then the operator's, then the request."""

from collections.abc import Mapping

from pydantic import JsonValue, ValidationError

from xtrain_dagster.apps.api.training_request import TrainingRequest
from xtrain_dagster.apps.sweeps.space import Search, read_search, with_values
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.evaluation import NO_GATE
from xtrain_dagster.recipe.fields import is_under
from xtrain_dagster.recipe.overrides import apply_overrides, refuse_secrets
from xtrain_dagster.recipe.problems import explain
from xtrain_dagster.recipe.schema import Recipe

DEFAULTS = {
    "meta": {"project": "xtrain-api", "run_name": "job"},
    "hardware": {"name": "local"},
    "autotune": {"enabled": False},
    "model": {"name": "model"},
    "data": {"source": "local", "path": "rows", "seq_len": 2048, "packing": False},
    "train": {"backend": "trl_local", "batch": {"grad_accum": 1}},
    "eval": NO_GATE,
}
THE_REQUESTS = ("model.name", "data.source", "data.path", "data.eval_path", "train.method")
NEVER = ("publish", "predict", "automation", "model.trust_remote_code", "model.revision")
SEARCHABLE = (
    "data.packing",
    "train.batch",
    "train.method",
    "train.optimizer",
    "train.schedule",
    "train.shuffle",
)
MOST_TRIALS = 100
SEARCH = "hyperparam_search_config"


def check_defaults(defaults: Mapping[str, str]) -> None:
    refuse_secrets(defaults)  # A job's recipe is among its artifacts.
    for name in defaults:
        if is_under(name, THE_REQUESTS) or "." not in name:
            raise UsageError(f"--set {name}: each request says that for itself.")
        if is_under(name, NEVER):
            raise UsageError(f"--set {name}: that does not apply to the API's jobs.")
    try:
        Recipe.model_validate(_with_operators(defaults))
    except ValidationError as error:
        raise UsageError(f"--set: {explain(error)[0][1]}") from None


def recipe_for(request: TrainingRequest, defaults: Mapping[str, str]) -> tuple[object, Recipe]:
    """As it will be written, and as it will be read."""
    content = with_values(_with_operators(defaults), request.values)
    try:
        return content, Recipe.model_validate(content)
    except ValidationError as error:
        place, sentence = explain(error)[0]
        name = ".".join(map(str, place))
        origin = next((o for field, o in request.origins.items() if is_under(name, [field])), None)
        raise UsageError(f"{origin}: {sentence}" if origin else sentence) from None


def _with_operators(defaults: Mapping[str, str]) -> object:
    # Under the name `local`, an architecture that the operator asks for would not count.
    own = DEFAULTS | {"hardware": {}} if "hardware.gfx_arch" in defaults else DEFAULTS
    return apply_overrides(own, defaults)


def search_in(config: Mapping[str, JsonValue], request: TrainingRequest) -> Search | None:
    known = {k: v for k, v in config.items() if k in Search.model_fields and "space" in config}
    for name in config.keys() - known.keys():
        why = "there is no space to search" if "space" not in config else "a search has no such key"
        request.ignored[f"{SEARCH}.{name:.100}"] = why
    if not known:
        return None
    search = read_search(known, SEARCH)
    for name in search.space:
        if not is_under(name, SEARCHABLE):
            raise UsageError(
                f"{SEARCH}.space: a request cannot set {name:.100}. It may search the fields "
                f"under {', '.join(SEARCHABLE)}."
            )
        if name in request.origins:
            request.ignored[request.origins[name]] = f"the search chooses {name}"
    if (search.trials or 0) > MOST_TRIALS or search.is_cut_short_at(MOST_TRIALS):
        raise UsageError(f"{SEARCH}: a job may have {MOST_TRIALS} trials at most. Set trials.")
    return search.model_copy(update={"trials": search.trials or MOST_TRIALS})
