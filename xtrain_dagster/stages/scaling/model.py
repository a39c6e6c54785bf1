"""transformers' Qwen3, with the initial weights that an experiment's seed gives."""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from xtrain_dagster.stages.scaling.config import SEQ_LEN, Architecture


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
