"""Refusing an adapter's targets from the names in the model's files, before it is loaded."""

import json
from collections.abc import Iterable

from safetensors import SafetensorError, safe_open

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.methods import Adapter

ROUTERS = {"gate", "router", "shared_expert_gate"}
MAY_BE_UNWRITTEN = {"all-linear", "lm_head", "gate_up_proj", *Adapter().target_modules}
"""A file may hold these tied, fused or under an older name, so only the loaded model can tell."""


def check_targets(adapter: Adapter, weights: Weights) -> None:
    wanted = {target.rpartition(".")[2] for target in adapter.target_modules}
    if wanted & MAY_BE_UNWRITTEN:
        return
    names = [name.removesuffix(".weight").removesuffix(".bias") for name in _tensor_names(weights)]
    layers = {name.rpartition(".")[2] for name in names if "norm" not in name} - ROUTERS
    if layers and not wanted & layers:
        raise nothing_to_adapt(adapter.target_modules, ", ".join(sorted(layers)))


def nothing_to_adapt(targets: Iterable[str], own: str) -> UsageError:
    return UsageError(
        f"target_modules: none of {', '.join(targets)} is a layer of this model. It has: {own}."
    )


def _tensor_names(weights: Weights) -> list[str]:
    """Empty where they cannot be had without a download."""
    if weights.base:
        return _tensor_names(weights.base)
    folder = local_folder(weights, with_tensors=False)
    try:
        if (index := folder / "model.safetensors.index.json").exists():
            return list(json.loads(index.read_bytes())["weight_map"])
        with safe_open(folder / "model.safetensors", "numpy") as tensors:
            return list(tensors.keys())
    except (OSError, ValueError, KeyError, SafetensorError):
        return []
