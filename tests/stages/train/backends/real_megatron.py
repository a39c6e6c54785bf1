"""Run with Megatron Core: builds the model of a Primus configuration on the CPU, and saves it.

It leaves the logits that Megatron computes beside the checkpoint that Megatron writes.
"""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

# Megatron asks for the current card even where it needs none.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.models.gpt.gpt_model import GPTModel  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")
SAME_NAMES = (*SIZES, "kv_channels", "qk_layernorm", "normalization", "add_bias_linear")


def save(folder):
    args = json.loads((folder / "overrides.json").read_text())
    config = TransformerConfig(
        **{name: args[name] for name in (*SAME_NAMES, "hidden_dropout", "attention_dropout")},
        layernorm_epsilon=args["norm_epsilon"],
        gated_linear_unit=args["swiglu"],
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=args["qk_layernorm"], normalization="RMSNorm"),
        vocab_size=640,
        max_sequence_length=args["max_position_embeddings"],
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_base=args["rotary_base"],
        rope_scaling=args["use_rope_scaling"],
        rope_scaling_factor=args["rope_scaling_factor"],
    ).eval()
    ids = torch.arange(48)[None] * 7
    future = torch.ones(1, 1, 48, 48).triu(1).bool()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.2)
        torch.save((ids, model(ids, torch.arange(48)[None], future)), folder / "logits.pt")
    (folder / "checkpoint").mkdir()
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(folder / "checkpoint"))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    for each in sys.argv[1:]:
        save(Path(each))
