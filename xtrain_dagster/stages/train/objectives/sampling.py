"""Drawing tokens so that a prompt's replies do not depend on which rank or batch it is in."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor


class SeededDraws(LogitsProcessor):
    """Leaves one token, drawn from the model's distribution by the Gumbel-max trick."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        """A seed for each group of replies."""
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        noise = torch.empty_like(scores)
        for part, generator in zip(noise.chunk(len(self.generators)), self.generators, strict=True):
            part.exponential_(generator=generator)
        drawn = (scores - noise.log_()).argmax(-1, keepdim=True)
        return torch.full_like(scores, -torch.inf).scatter_(-1, drawn, 0.0)
