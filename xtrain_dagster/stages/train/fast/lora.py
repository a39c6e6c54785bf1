"""LoRA layers that read the same input, computed together."""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn


def is_plain_lora(layer: Any) -> bool:
    if type(layer) is not LoraLinear:
        return False
    plain = type(layer.base_layer) is nn.Linear and not layer.lora_variant
    return plain and isinstance(layer.lora_dropout["default"], nn.Identity)


def project(hidden: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Each layer's output for a (tokens, width) input. Layers of any other kind run alone."""
    if not all(map(is_plain_lora, layers)):
        return tuple(layer(hidden) for layer in layers)
    if any(layer.disable_adapters or layer.merged for layer in layers):
        return tuple(layer.base_layer(hidden) for layer in layers)
    kind, dtype = hidden.device.type, layers[0].base_layer.weight.dtype
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    downs = [layer.lora_A["default"].weight * layer.scaling["default"] for layer in layers]
    return _Lora.apply(
        hidden.to(dtype),
        (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype),
        *(layer.lora_B["default"].weight.to(dtype) for layer in layers),
        *(layer.base_layer.weight.to(dtype) for layer in layers),
        *(layer.base_layer.bias for layer in layers),
    )


class _Lora(torch.autograd.Function):
    """The frozen product adds into the adapter's, so no tensor of that size is the adapter's own.

    It takes the input, all the scaled down matrices as one, and then each layer's up matrix,
    each one's frozen weight and each one's frozen bias.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        ups, weights, biases = _in_thirds(rest)
        narrow = hidden @ down.T
        ctx.save_for_backward(hidden, down, narrow, *rest)
        parts = zip(_by_layer(narrow, ups), ups, weights, biases, strict=True)
        return tuple(
            nn.functional.linear(part, up, bias).addmm_(hidden, weight.T)
            for part, up, weight, bias in parts
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, down, narrow, *rest = ctx.saved_tensors
        ups, weights, _ = _in_thirds(rest)
        by_narrow = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], dim=1)
        by_ups = [grad.T @ part for grad, part in zip(grads, _by_layer(narrow, ups), strict=True)]
        by_hidden = None
        if ctx.needs_input_grad[0]:
            by_hidden = by_narrow @ down
            for grad, weight in zip(grads, weights, strict=True):
                by_hidden.addmm_(grad, weight)
        return by_hidden, by_narrow.T @ hidden, *by_ups, *[None] * 2 * len(grads)


def _in_thirds(items: Any) -> tuple[Any, Any, Any]:
    count = len(items) // 3
    return items[:count], items[count:-count], items[-count:]


def _by_layer(narrow: Tensor, ups: list[Tensor]) -> tuple[Tensor, ...]:
    return narrow.split([up.shape[1] for up in ups], dim=1)
