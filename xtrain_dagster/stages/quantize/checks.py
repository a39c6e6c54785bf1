"""What quantizing and merging need of the machine, refused before any data is read."""

import shutil
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.device import Device, host_memory, torch_build
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import memory_text
from xtrain_dagster.base.requirements import missing_compiler, path_with_tools, require_extra
from xtrain_dagster.base.worker_memory import worker_memory
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.config import read_config, stored_dtype
from xtrain_dagster.models.mixtures import has_experts
from xtrain_dagster.models.weights import SHARD_BYTES
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.evaluate.pins import scoring_dtype
from xtrain_dagster.stages.quantize.architectures import check_architecture
from xtrain_dagster.stages.quantize.schemes import Scheme, choose_scheme
from xtrain_dagster.stages.train.memory import RUNTIME_BYTES
from xtrain_dagster.stages.train.shape import Shape, shape_of, width_of
from xtrain_dagster.stages.train.targets import adapts_embeddings, adapts_head

WORKING_COPIES = 4
"""In float32, of the largest matrix: Quark's on the device, or a merge's two in float64."""


def check_quark(invocation: Invocation) -> dict[str, JsonValue]:
    settings, device = invocation.recipe.quantize, invocation.device
    require_extra("quark", "quantize", f"quantize.scheme {settings.scheme}")
    config = read_config(invocation.base_model())
    scheme = choose_scheme(settings, config)
    check_architecture(config, scheme)
    check_compilers(scheme, settings.scheme, device)
    check_rocminfo(device)
    dtype = scoring_dtype(invocation)
    check_memory(config, dtype, scheme, device)
    # Each is named only where it applies, so that other exports keep their keys.
    content: dict[str, JsonValue] = {}
    if dtype != "float32" or _trains_unquantized_tensors(invocation.recipe):
        content["the rounding to 16 bits"] = "without bias"
    if has_experts(config):
        content["the experts' format"] = "quantized"
    return content


def _trains_unquantized_tensors(recipe: Recipe) -> bool:
    if (adapter := recipe.train.adapter) is None:
        return True
    return adapts_embeddings(adapter) or adapts_head(adapter)


def check_compilers(scheme: Scheme, name: str, device: Device) -> None:
    if not scheme.is_fp8 and (missing := missing_compiler(device.kind)):
        raise UsageError(
            f"quantize.scheme: {name} needs {missing} to build Quark's kernels. "
            "Install it, or use quark_fp8, which needs no compiler."
        )


def check_rocminfo(device: Device) -> None:
    """It is looked for and not run: on a cluster this pod has a worker's image, but no card."""
    is_needed = device.kind == "rocm" and "hip" in torch_build()
    if is_needed and shutil.which("rocminfo", path=path_with_tools()) is None:
        raise UsageError(
            f"quantize: on {device.name} Quark needs rocminfo, which is not on PATH, beside this "
            "Python or under ROCM_PATH. Install it, or set quantize.enabled: false."
        )


def check_memory(config: dict[str, Any], dtype: str, scheme: Scheme, device: Device) -> None:
    """Quark takes the whole model, which is merged on the host and then goes to one card."""
    if (shape := shape_of(config)) is None:
        return
    need = _working_bytes(shape) + shape.weights * width_of(dtype)
    if scheme.algorithm:  # GPTQ holds a square of its inputs' width, with its inverse and factor.
        need += 4 * WORKING_COPIES * max(ins for _, ins, _ in shape.matrices.values()) ** 2
    places = [("the host", need + RUNTIME_BYTES["cpu"], worker_memory(device.count))]
    if device.torch_name == "cuda" and device.usable_bytes:
        places.append((f"one {device.name}", need + RUNTIME_BYTES["gpu"], device.usable_bytes))
    for place, needed, there in places:
        if needed > there:
            raise UsageError(
                f"quantize: quantizing this model from {dtype} needs about {memory_text(needed)} "
                f"on {place}, which has {memory_text(there)} to use. Run it where there is more "
                "memory, or set quantize.enabled: false."
            )


def check_merge_memory(config: dict[str, Any], dtype: str) -> None:
    """A base stays a mapped file, unless loading converts its type or stacks its experts."""
    if (shape := shape_of(config)) is None:
        return
    held = shape.weights * width_of(dtype)
    is_mixture = any(copies > 1 for copies, _, _ in shape.matrices.values())
    if stored_dtype(config) == dtype and not is_mixture:
        held = min(held, SHARD_BYTES + shape.layer_weights // shape.layers * width_of(dtype))
    if (need := held + _working_bytes(shape) + RUNTIME_BYTES["cpu"]) > host_memory():
        raise UsageError(
            f"Merging this model in {dtype} needs about {memory_text(need)}, and the machine or "
            f"pod that runs xtrain has {memory_text(host_memory())}. Give it more memory."
        )


def _working_bytes(shape: Shape) -> int:
    return 4 * WORKING_COPIES * max(n * ins * outs for n, ins, outs in shape.matrices.values())
