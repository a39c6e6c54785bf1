"""Whether the disk can hold what a run is about to make."""

import errno
import re
import shutil
from pathlib import Path

from xtrain_dagster.base.errors import TransientError, as_expected
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.models.checks import TENSOR_SUFFIXES
from xtrain_dagster.models.config import read_config, stored_dtype
from xtrain_dagster.models.hub import config_file
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.evaluate.pins import float_dtype
from xtrain_dagster.stages.train.disk import checkpoint_bytes, fullest_bytes
from xtrain_dagster.stages.train.sampler_costs import vllm_bytes
from xtrain_dagster.stages.train.shape import Shape, model_shape

HALF, SINGLE = 2, 4
QUANTIZED_BYTES = {"quark_fp8": 1.0, "quark_mxfp4": 0.53, "gptq_rocm": 0.53}
"""For each weight of the layers, with its share of the scales."""
CONVERTED_BYTES = {"gguf_f16": 2.0, "gguf_q8_0": 1.07, "gguf_q4_k_m": 2.0}
"""For each weight, in the converter's file. Q4_K_M is made from one of 16 bits."""
HISTORY_BYTES = 4 << 20
"""For one run's database in Dagster, and for the journals of those that all runs share."""


def needed_bytes(invocation: Invocation, *, serves: bool = True, resumable: int = 0) -> int | None:
    """What a run that trains adds to the store at its fullest. None for an unfamiliar model.

    `resumable` is what an earlier attempt has saved, which this one replaces and then deletes.
    """
    if (shape := model_shape(invocation)) is None:
        return None
    recipe = invocation.recipe
    training = fullest_bytes(recipe, shape) + _sampler_bytes(invocation, shape)
    later = checkpoint_bytes(recipe, shape) + (serving_bytes(invocation, shape) if serves else 0)
    return max(0, max(training, later) - resumable)


def serving_bytes(invocation: Invocation, shape: Shape) -> int:
    """The served weights or, before them, the merged copy of an adapter that vLLM scores."""
    recipe, on_gpu = invocation.recipe, invocation.device.torch_name == "cuda"
    width = SINGLE if float_dtype(recipe) == "float32" else HALF
    merged = shape.weights * (width if on_gpu else SINGLE)
    if not recipe.quantize.applied_scheme:
        return merged
    if recipe.quantize.is_gguf:  # The merged weights are there until the converter has ended.
        return merged + int(shape.weights * CONVERTED_BYTES[recipe.quantize.scheme])
    layers = int(shape.layer_weights * QUANTIZED_BYTES[recipe.quantize.scheme])
    is_copied = recipe.train.adapter and on_gpu and find_program("vllm")
    return max(layers + shape.embedding_weights * width, merged if is_copied else 0)


def _sampler_bytes(invocation: Invocation, shape: Shape) -> int:
    """GRPO hands vLLM its weights as files."""
    recipe, adapter = invocation.recipe, invocation.recipe.train.adapter
    if not vllm_bytes(recipe, shape, invocation.device, "bfloat16"):
        return 0
    start = invocation.base_model()
    whole = shape.weights if adapter is None or start.base or _is_single(start) else 0
    return HALF * (whole + (2 * shape.adapter_weights(adapter) if adapter else 0))


def _is_single(weights: Weights) -> bool:
    return weights.is_trained_whole and stored_dtype(read_config(weights)) == "float32"


def _download(invocation: Invocation) -> tuple[Path, int] | None:
    """Where a Hub model's weights will go and the bytes still to come, unless all are there."""
    weights, shape = invocation.base_model(), model_shape(invocation)
    while weights.base:
        weights = weights.base
    if weights.folder or shape is None:
        return None
    folder = config_file(weights).parent
    files = [path for path in folder.iterdir() if path.suffix in TENSOR_SUFFIXES]
    # A download that was cut off leaves some shards, whose names say how many there are.
    totals = [int(found[1]) for path in files if (found := re.search(r"-of-(\d+)$", path.stem))]
    if len(files) >= max(totals, default=1):
        return None
    return folder, max(0, shape.weights * HALF - sum(path.stat().st_size for path in files))


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


def require_history_room(home: Home) -> None:
    if free_bytes(home.dagster) < HISTORY_BYTES:
        raise as_expected(OSError(errno.ENOSPC, "no room for Dagster's records"))


def require_room(invocation: Invocation, key: str | None = None, *, serves: bool = True) -> None:
    """For a run that will train. Until the checkpoint's `key` is known, any state may be its."""
    store = invocation.home.store
    states = invocation.store.state_folder(key or "*")
    resumable = max(map(_bytes_under, states.parent.glob(states.name)), default=0)
    needed = needed_bytes(invocation, serves=serves, resumable=resumable) or 0
    if download := _download(invocation):
        folder, size = download
        if folder.stat().st_dev == nearest_existing(store).stat().st_dev:
            needed += size
        else:
            _require(size, folder, "Free some space there, or set HF_HOME to a larger disk.")
    _require(needed, store, "Free some space, for example with xtrain gc.")


def _bytes_under(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in files_under(folder))
    except FileNotFoundError:  # Another run is saving there.
        return 0


def _require(needed: int, folder: Path, remedy: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise TransientError(
            f"This run needs at least {file_size_text(needed)} in {folder}, which has "
            f"{file_size_text(free)} free. {remedy}"
        )
