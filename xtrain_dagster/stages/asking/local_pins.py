"""A teacher or a judge that xtrain runs itself, checked and frozen before a run starts."""

import json
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import recipes_folder
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.model_names import RELEASE_PREFIX, circle_of, parent_recipe
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.llama_command import room_for
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.inference.vllm_check import check_vllm
from xtrain_dagster.models.checks import check_loadable, require_tensors
from xtrain_dagster.models.config import read_config, stored_dtype
from xtrain_dagster.models.stored_template import has_template
from xtrain_dagster.models.trainable import check_writes_text
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.recipe.catalog import read_catalog
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import gpu_dtype, open_release
from xtrain_dagster.stages.asking.memory import check_merging, fit_copy


class LocalModel(Record):
    weights: Weights
    dtype: str = "float32"
    vllm: Path | None = None
    release: tuple[str, int] | None = None
    """Its recipe and its number. The fields below are then those that it is served with."""
    answering: Answering = Answering()
    template_variables: dict[str, JsonValue] = {}
    serve: Serve = Serve()

    @property
    def name(self) -> str:
        return self.weights.name

    @property
    def identity(self) -> str:
        """Without the device and the engine, so that another machine repeats no request."""
        held = self.answering.model_dump(
            include={"system_prompt", "labels", "spellings", "redaction"}
        )
        schema = json.dumps(self.answering.answer_schema)  # Its order is that of the answer.
        return hash_value([self.weights.identity, held, schema, self.template_variables])


def find_local(invocation: Invocation, name: str, field: str) -> LocalModel:
    """Whatever the device is."""
    if recipe := parent_recipe(name):
        _refuse_circle(invocation, recipe, field)
        return _released(invocation, recipe, field)
    return _named(invocation, name, field)


def pin_local(invocation: Invocation, name: str, field: str) -> LocalModel:
    model = find_local(invocation, name, field)
    if invocation.device.torch_name == "cuda":
        model = model.model_copy(update={"vllm": find_program("vllm")})
    else:
        model = model.model_copy(update={"dtype": "float32"})
    try:
        _require_fit(model, invocation)
    except UsageError as error:
        raise UsageError(f"{field}: {error}") from None
    return model


def _named(invocation: Invocation, name: str, field: str) -> LocalModel:
    weights = invocation.model(name, field)
    check_loadable(weights, field)
    require_tensors(weights, field)
    check_writes_text(weights, field)
    if not has_template(weights):
        raise UsageError(
            f"{field}: {weights.name} has no chat template, so it cannot be asked. Name a chat "
            "model, such as its Instruct version."
        )
    is_float16 = stored_dtype(read_config(weights)) == "float16"
    return LocalModel(weights=weights, dtype="float16" if is_float16 else "bfloat16")


def _released(invocation: Invocation, recipe: str, field: str) -> LocalModel:
    registry = Registry.of(invocation.home, recipe)
    # The run resolves a name once, so all its stages get the same release.
    number = int(invocation.model(RELEASE_PREFIX + recipe, field).name.rpartition("@")[2])
    folder, name = registry.folder(number), f"{RELEASE_PREFIX}{recipe}@{number}"
    if damage := damage_of(folder, registry.usable(number), SERVED, invocation.store):
        raise UsageError(
            f"{field}: {name} is damaged: {damage}. Restore it, or run: xtrain rollback {recipe}"
        )
    release = open_release(folder)
    writes_json = field.startswith("eval.judge") or invocation.recipe.data.generate == "questions"
    if release.answering.labels and writes_json:
        raise UsageError(
            f"{field}: {name} answers only with its labels, and here it would have to write "
            "JSON. Name another model."
        )
    return LocalModel(
        weights=release.weights.model_copy(update={"name": name}),
        dtype=gpu_dtype(folder),
        release=(recipe, number),
        answering=release.answering,
        template_variables=release.bundle.chat_template_kwargs,
        serve=release.bundle.serve,
    )


def _refuse_circle(invocation: Invocation, parent: str, field: str) -> None:
    file = invocation.file

    def read(name: str) -> Recipe | None:
        for folder in (file.path.parent, recipes_folder()):
            for found in read_catalog(folder, only={name}):
                return found.recipe if isinstance(found, RecipeFile) else None
        return None

    if parent == file.name:
        raise UsageError(
            f"{field}: a recipe cannot ask its own release, which would teach or mark itself. "
            "Name another model."
        )
    if circle := circle_of(file.name, parent, read):
        raise UsageError(
            f"{field}: these recipes each use the next one's release, so each new release would "
            f"start another run: {', '.join(circle)}. Name another model in one of them."
        )


def _require_fit(model: LocalModel, invocation: Invocation) -> None:
    weights, device = model.weights, invocation.device
    if weights.gguf:
        require_llama_cpp(f"Asking {weights.name}, a GGUF file,")
        room_for(weights.gguf.parent, device, weights.name)
        return
    config = read_config(weights)
    fit_copy(config, model.dtype, device, weights.name, "Running")
    if model.vllm:
        check_vllm(model.vllm, device, invocation.store.cache_folder("vllm"), weights, model.dtype)
    elif weights.base:
        check_merging(config, model.dtype, device, weights.name)
