"""From a model's name in a recipe to weights that cannot change under the run."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.models.hub import ADAPTER_CONFIG, CONFIG, NO_GGUF, resolve_commit, small_files
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.inputs import asked_models
from xtrain_dagster.recipe.load import RecipeFile, recipe_name
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.store.store import Store

RELEASE_PREFIX = "release:"
HUB_PREFIX = "hf://"
MOST_ADAPTERS = 16
MODEL_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".safetensors", ".bin"}
WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")


def parent_recipe(name: str) -> str | None:
    """The recipe that a `release:<recipe>` name refers to."""
    if not name.startswith(RELEASE_PREFIX):
        return None
    return recipe_name(name.removeprefix(RELEASE_PREFIX).strip())


def parent_recipes(recipe: Recipe) -> list[str]:
    """Those whose live releases it starts from, or has as its teacher or its judge."""
    asked = [spec.model for spec in asked_models(recipe).values() if not spec.url]
    return [*dict.fromkeys(filter(None, map(parent_recipe, [recipe.model.name, *asked])))]


def circle_of(name: str, parent: str, read: Callable[[str], Recipe | None]) -> list[str] | None:
    """The recipes from `name`, by way of `parent`, back to `name`, if their releases lead there."""
    waiting, seen = [[name, parent]], set[str]()
    while waiting:
        chain = waiting.pop()
        if chain[-1] == name:
            return chain
        if chain[-1] not in seen and (recipe := read(chain[-1])):
            seen.add(chain[-1])
            waiting += [[*chain, each] for each in parent_recipes(recipe)]
    return None


def pin_model(
    name: str,
    revision: str | None,
    field: str,
    file: RecipeFile,
    home: Home,
    store: Store,
    adapters_above: int = 0,
) -> Weights:
    trust = file.recipe.model.trust_remote_code
    if parent := parent_recipe(name):
        registry = Registry.of(home, parent)
        live = registry.snapshot().live
        if live is None:
            raise UsageError(f"{field}: recipe {parent} has no live release. Run it first.")
        return registry.checkpoint(live, f"{RELEASE_PREFIX}{parent}@{live.number}")
    if name.lower().endswith(".gguf") and not file.resolve(name).is_dir():
        raise UsageError(f"{field}: {name} is a GGUF file. {NO_GGUF}")
    if name and not name.startswith(HUB_PREFIX) and (folder := file.resolve(name)).is_dir():
        identity = _folder_identity(folder, field, store)
        weights = Weights(name=name, identity=identity, folder=folder, trust_remote_code=trust)
    else:
        name = name.removeprefix(HUB_PREFIX)
        commit = resolve_commit(name, revision, field, store.cache_folder("hub-commits"))
        identity = hash_value([name, commit])
        weights = Weights(name=name, identity=identity, commit=commit, trust_remote_code=trust)
    if not ((folder := small_files(weights)) / ADAPTER_CONFIG).is_file():
        return weights
    if adapters_above == MOST_ADAPTERS:
        raise UsageError(f"{field}: the bases of {name} lead to no whole model.")
    if weights.folder and any(any(folder.glob(pattern)) for pattern in WHOLE_WEIGHTS):
        raise UsageError(
            f"{field}: {folder} holds both a whole model and an {ADAPTER_CONFIG}. Move one of "
            "them to a folder of its own."
        )
    under, revision = adapter_base(folder, field)
    under = _found_base(under, weights, field, file)
    place = field if adapters_above else f"{field}, the adapter's base"
    base = pin_model(under, revision, place, file, home, store, adapters_above + 1)
    identity = hash_value([base.identity, identity])
    return weights.model_copy(update={"base": base, "identity": identity})


def adapter_base(folder: Path, field: str) -> tuple[str, str | None]:
    """The name and revision of the model that a PEFT adapter was trained on."""
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
    except (OSError, ValueError, LookupError, TypeError):
        name = revision = None
    if not name or not isinstance(name, str):
        raise UsageError(
            f"{field}: {folder / ADAPTER_CONFIG} names no base_model_name_or_path. Write there the "
            "model that the adapter was trained on."
        )
    if (cached := IN_HUB_CACHE.search(name)) and not Path(name).is_dir():  # Another machine's.
        name, revision = cached[1].replace("--", "/"), cached[2]
    return (HUB_PREFIX + name, str(revision)) if revision else (name, None)


def _found_base(name: str, adapter: Weights, field: str, file: RecipeFile) -> str:
    """A relative path began where the adapter was trained, which is usually a folder above it."""
    if name.startswith(HUB_PREFIX):
        return name
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if adapter.folder is None:  # What lies on the Hub does not choose among this machine's files.
        if not is_path:
            return HUB_PREFIX + name
        remedy = "Download the adapter, and write the base's name or folder"
    else:
        if parent_recipe(name) or file.resolve(name).is_dir():
            return name
        for folder in (adapter.folder, *adapter.folder.parents):
            if (folder / name / CONFIG).is_file():
                return str((folder / name).resolve())
        if not is_path:
            return name
        remedy = "Write its name on the Hub, or its folder,"
    raise UsageError(
        f"{field}: {adapter.name} is an adapter for {name}, which cannot be found. {remedy} as "
        f"base_model_name_or_path in its {ADAPTER_CONFIG}."
    )


def _folder_identity(folder: Path, field: str, store: Store) -> str:
    if not any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
        if any(folder.glob("*.gguf")):
            raise UsageError(f"{field}: {folder} holds no {CONFIG}. {NO_GGUF}")
        raise UsageError(f"{field}: {folder} holds no config.json, so it is not a model's folder.")
    names = [
        name
        for name in (path.relative_to(folder) for path in files_under(folder))
        if name.suffix in MODEL_SUFFIXES and not any(part.startswith(".") for part in name.parts)
    ]
    digests = store.digests([folder / name for name in names])
    return hash_value(dict(zip((name.as_posix() for name in names), digests, strict=True)))
