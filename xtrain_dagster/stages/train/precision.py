"""The types that a run computes in and holds its frozen weights in."""

from pathlib import Path
from typing import Literal, cast, get_args

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.schema import Recipe

Dtype = Literal["float32", "bfloat16", "float16"]

NATIVE_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def compute_dtype(recipe: Recipe, device: Device) -> Dtype:
    """The nearest to `train.precision` that works well here. On a CPU, a plan may know better."""
    _trainable_in(recipe.model.torch_dtype, "model.torch_dtype")
    asked = _trainable_in(recipe.train.precision, "train.precision")
    if device.kind == "mps":
        return "float32"
    if device.kind == "cpu":
        return "bfloat16" if asked != "float32" and _has_native_bfloat16() else "float32"
    return asked


def weights_dtype(recipe: Recipe, compute: Dtype) -> Dtype:
    """For frozen and for exported weights."""
    return "float32" if recipe.model.torch_dtype == "float32" else compute


def held_dtype(recipe: Recipe, compute: Dtype) -> Dtype:
    """Of the model's own weights in training. Trained ones need float32, or updates round away."""
    return weights_dtype(recipe, compute) if recipe.train.adapter else "float32"


def _trainable_in(precision: str, field: str) -> Dtype:
    if precision in get_args(Dtype):
        return cast(Dtype, precision)
    raise UsageError(
        f"{field}: the built-in trainer cannot train in {precision}. Use bfloat16; "
        "quantize.scheme sets the precision of the released weights."
    )


def _has_native_bfloat16() -> bool:
    try:
        flags = Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    except OSError:
        return False
    return not NATIVE_BFLOAT16_FLAGS.isdisjoint(flags)
