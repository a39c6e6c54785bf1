"""An experiment's model, which is transformers' Qwen3 from a seed, and its optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from xtrain_dagster.stages.scaling.config import SEQ_LEN, AdamW, Architecture, Sgd

MOMENTS = ("mean", "square")


def build_model(architecture: Architecture, seed: int, end: int | None = None) -> Qwen3ForCausalLM:
    """In float32 on the CPU, so that a seed gives the same weights for every device."""
    config = Qwen3Config(
        **architecture.model_dump(exclude={"rope_theta", "dtype"}),
        rope_parameters={"rope_type": "default", "rope_theta": float(architecture.rope_theta)},
        max_position_embeddings=SEQ_LEN,
        eos_token_id=end,
    )
    model = Qwen3ForCausalLM(config)
    generator = torch.Generator().manual_seed(seed % 2**64)
    embedding = model.get_input_embeddings().weight
    with torch.no_grad():
        embedding.normal_(generator=generator)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and layer.weight is not embedding:
                bound = layer.in_features**-0.5
                for weight in layer.parameters():
                    weight.uniform_(-bound, bound, generator=generator)
    return model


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
