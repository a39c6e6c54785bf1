"""RMS norm and SwiGLU, forward and backward: as written here, compiled, or Liger's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from xtrain_dagster.stages.train.plan import KernelSet


@dataclass(frozen=True)
class Kernels:
    """Both take (tokens, width) tensors."""

    norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]


def make_kernels(name: KernelSet, may_compile: Callable[[], bool]) -> Kernels:
    if name == "liger":
        from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

        # The residual branch still needs the gradient that Liger's norm would overwrite.
        return Kernels(partial(liger_rms_norm, in_place=False), liger_swiglu)
    steps: list[Callable[..., Any]] = [_norm, _norm_backward, _swiglu, _swiglu_backward]
    if name == "compiled":
        steps = [_compiled(step, may_compile) for step in steps]
    return Kernels(partial(_Norm.apply, *steps[:2]), partial(_SwiGlu.apply, *steps[2:]))


def _compiled(step: Callable[..., Any], may_compile: Callable[[], bool]) -> Callable[..., Any]:
    """Once compiling is over, a call that no compiled form fits runs as written."""
    # A pool of compiling processes would outlast the four small functions that it is for.
    compiled = torch.compile(step, dynamic=True, fullgraph=True, options={"compile_threads": 1})
    settled = torch.compiler.set_stance("eager_on_recompile")(compiled)
    return lambda *inputs: (compiled if may_compile() else settled)(*inputs)


def _norm(hidden: Tensor, weight: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.rsqrt(length.square() / hidden.shape[-1] + epsilon)
    return (hidden * scale).to(hidden.dtype).mul_(weight), scale


def _norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    weighted = grad.float() * weight
    along = (weighted * hidden).mean(-1, keepdim=True) * scale.square()
    return weighted.addcmul_(hidden, along, value=-1).mul_(scale).to(hidden.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    by_up = torch.nn.functional.silu(gate).mul_(grad)
    return torch.ops.aten.silu_backward(grad * up, gate), by_up


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, device=device)


def _plain(*tensors: Tensor) -> list[Tensor]:
    """Alike in all but size, so that one compiled form serves every call."""
    return [each.contiguous().data for each in tensors]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Any, back: Any, hidden: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        output, scale = step(*_plain(hidden, weight), _constant(epsilon, hidden.device))
        ctx.save_for_backward(hidden, weight, scale)
        ctx.back = back
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        by_weight = (grad * hidden * scale).sum(0) if ctx.needs_input_grad[3] else None
        return None, None, ctx.back(*_plain(grad, hidden, weight, scale)), by_weight, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Any, back: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.back = back
        return step(*_plain(gate, up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(*_plain(grad, *ctx.saved_tensors))
