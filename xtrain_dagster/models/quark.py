"""Running an AMD Quark export in plain PyTorch."""

import os
import sys
import sysconfig
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
from filelock import FileLock
from transformers import PreTrainedModel

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.processes import setting_variables
from xtrain_dagster.base.requirements import require_extra

BUILDS = "TORCH_EXTENSIONS_DIR"


@cache
def prepare_quark() -> None:
    """Call before Quark is imported."""
    require_extra("quark", "quantize", "A quantized model")
    os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")
    os.environ.setdefault("QUARK_LOG_LEVEL", "warning")
    # Quark builds its kernels with ninja, which is not on the path unless the venv is active.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([path, scripts])
    _build_kernels()


def _build_kernels() -> None:
    """torch locks a build with a file that a kill leaves behind, and then waits on it for ever.

    In a folder of our own, under a lock that the kernel frees, any such file is known to be stale.
    """
    given = os.environ.get(BUILDS)
    caches = Path(given or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "xtrain" / f"quark-{hash_value([sys.prefix, str(torch.__version__)])[:12]}"
    with FileLock(folder / "build.lock"):
        for stale in folder.glob("*/lock"):
            stale.unlink()
        with setting_variables({BUILDS: str(folder)}):
            import_module("quark.torch.kernel.hw_emulation.extensions")


class UnpackedLinear(torch.nn.Module):
    """Computes what Quark's layer does on one sequence, whatever the batch, and faster.

    Quark unpacks the weights again on every call. And it scales "per token" along the second
    axis, so that in a batch the sequences would share their scales and change each other's scores.
    """

    def __init__(self, packed: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        weight = packed.get_submodule("weight_quantizer")(packed.get_parameter("weight").data)
        self.weight = torch.nn.Parameter(weight.to(dtype).contiguous(), requires_grad=False)
        self.bias = packed.bias
        self.round_inputs = packed.input_quantizer

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self.round_inputs, torch.nn.Module):
            tokens = inputs.reshape(1, -1, inputs.shape[-1])
            inputs = self.round_inputs(tokens).to(inputs.dtype).reshape(inputs.shape)
        assert self.bias is None or isinstance(self.bias, torch.Tensor)
        return torch.nn.functional.linear(inputs, self.weight, self.bias)


def unpack_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear

    for name, layer in list(model.named_modules()):
        weights_alone = type(layer) is QParamsLinear and not (
            layer.bias_quantizer or layer.output_quantizer
        )
        if weights_alone and layer.weight_quantizer is not None:
            model.set_submodule(name, UnpackedLinear(layer, dtype))
