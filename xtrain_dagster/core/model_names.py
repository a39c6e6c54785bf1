"""From a model's name in a recipe to weights that cannot change under the run."""

import json
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.models.hub import resolve_commit
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.load import RecipeFile, recipe_name
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.store.store import Store

RELEASE_PREFIX = "release:"
HUB_PREFIX = "hf://"
ADAPTER_CONFIG = "adapter_config.json"
MOST_ADAPTERS = 16
MODEL_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".safetensors", ".bin"}


def parent_recipe(name: str) -> str | None:
    """The recipe that a `release:<recipe>` name refers to."""
    if not name.startswith(RELEASE_PREFIX):
        return None
    return recipe_name(name.removeprefix(RELEASE_PREFIX).strip())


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
    if name and not name.startswith(HUB_PREFIX) and (folder := file.resolve(name)).is_dir():
        identity, base = _folder_identity(folder, field, store), None
        if not (folder / "config.json").is_file():
            if adapters_above == MOST_ADAPTERS:
                raise UsageError(f"{field}: the bases of {folder} lead to no whole model.")
            under = adapter_base(folder, field)
            place = field if adapters_above else f"{field}, the adapter's base"
            base = pin_model(*under, place, file, home, store, adapters_above + 1)
            identity = hash_value([base.identity, identity])
        return Weights(
            name=name, identity=identity, folder=folder, base=base, trust_remote_code=trust
        )
    name = name.removeprefix(HUB_PREFIX)
    commit = resolve_commit(name, revision, field, store.cache_folder("hub-commits"))
    identity = hash_value([name, commit])
    return Weights(name=name, identity=identity, commit=commit, trust_remote_code=trust)


def adapter_base(folder: Path, field: str) -> tuple[str, str | None]:
    """The name and revision of the model that a PEFT adapter was trained on."""
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
    except (OSError, ValueError, LookupError, TypeError):
        name = revision = None
    if not name or not isinstance(name, str):
        raise UsageError(f"{field}: {folder / ADAPTER_CONFIG} names no base_model_name_or_path.")
    return (HUB_PREFIX + name, str(revision)) if revision else (name, None)


def _folder_identity(folder: Path, field: str, store: Store) -> str:
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        raise UsageError(f"{field}: {folder} holds no config.json, so it is not a model's folder.")
    names = [
        name
        for name in (path.relative_to(folder) for path in files_under(folder))
        if name.suffix in MODEL_SUFFIXES and not any(part.startswith(".") for part in name.parts)
    ]
    digests = store.digests([folder / name for name in names])
    return hash_value(dict(zip((name.as_posix() for name in names), digests, strict=True)))
