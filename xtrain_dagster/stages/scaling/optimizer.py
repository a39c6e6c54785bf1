"""An experiment's optimizer."""

from collections.abc import Iterable
from typing import Any

import torch

from xtrain_dagster.stages.scaling.config import AdamW, Sgd

MOMENTS = ("mean", "square")


def make_optimizer(
    parameters: Iterable[torch.nn.Parameter], settings: AdamW | Sgd
) -> torch.optim.Optimizer:
    rate = settings.lr_scheduler.peak_value
    if isinstance(settings, Sgd):
        return torch.optim.SGD(parameters, rate)
    return RootedAdamW(parameters, rate, settings)


class RootedAdamW(torch.optim.Optimizer):
    """AdamW over sqrt(v̂ + eps_root) + eps. PyTorch's has no term under the root."""

    def __init__(
        self, parameters: Iterable[torch.nn.Parameter], rate: float, settings: AdamW
    ) -> None:
        super().__init__(parameters, {"lr": rate, "step": 0})
        self.settings = settings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        settings, (group,) = self.settings, self.param_groups
        group["step"] += 1
        weights, rate, step = group["params"], group["lr"], group["step"]
        if step == 1:
            for weight in weights:
                self.state[weight] = {name: torch.zeros_like(weight) for name in MOMENTS}
        means, squares = ([self.state[w][name] for w in weights] for name in MOMENTS)
        gradients = [weight.grad for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - settings.beta1)
        torch._foreach_mul_(squares, settings.beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - settings.beta2)
        scales = torch._foreach_div(squares, 1 - settings.beta2**step)
        torch._foreach_add_(scales, settings.eps_root)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, settings.eps)
        torch._foreach_mul_(weights, 1 - rate * settings.weight_decay)
        torch._foreach_addcdiv_(weights, means, scales, -rate / (1 - settings.beta1**step))
