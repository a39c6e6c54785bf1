"""torchtune. Its builders for each size are left aside for the general ones that they call."""

import re
from pathlib import Path

import torch
from torch import Tensor

from xtrain_dagster.recipe.methods import ATTENTION_PROJECTIONS, Dora, Dpo, QLora
from xtrain_dagster.stages.train.backends.architecture import architecture_of
from xtrain_dagster.stages.train.backends.inside.orders import ROWS, SNAPSHOTS
from xtrain_dagster.stages.train.backends.task import (
    BASE,
    INSIDE,
    Backend,
    Config,
    TrainingTask,
    read_tensors,
)

RECIPE = f"{INSIDE}.tune_recipe"
OPTIMIZERS = {
    "adamw_torch_fused": "torch.optim.AdamW",
    "adamw_torch": "torch.optim.AdamW",
    "adam": "torch.optim.Adam",
    "sgd": "torch.optim.SGD",
    "adamw_8bit": "bitsandbytes.optim.AdamW8bit",
    "lion": "bitsandbytes.optim.Lion32bit",
}
LAYERS = {
    **{f"attn.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")},
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
PARTS = {
    "lora_a.weight": "lora_A.weight",
    "lora_b.weight": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
}


def translate(task: TrainingTask) -> Config:
    train, is_qwen = task.recipe.train, task.model_config["model_type"] == "qwen2"
    settings = train.optimizer
    optimizer: Config = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    optimizer |= {} if settings.name == "sgd" else {"betas": list(settings.betas)}
    optimizer |= {"fused": True} if settings.name == "adamw_torch_fused" else {}
    config = {
        "output_dir": SNAPSHOTS,
        "model": _model(task),
        "tokenizer": {"_component_": "types.SimpleNamespace", "pad_id": task.pad_id},
        "dataset": {"_component_": f"{RECIPE}.Rows", "path": ROWS},
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": BASE,
            "checkpoint_files": sorted(
                p.name for p in (task.work / BASE).glob("model*.safetensors")
            ),
            "model_type": "QWEN2" if is_qwen else "LLAMA3_2",
            "output_dir": SNAPSHOTS,
        },
        "resume_from_checkpoint": False,
        "optimizer": {"_component_": OPTIMIZERS[settings.name], **optimizer},
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": task.warmup,
            "num_cycles": 0.0 if train.schedule.type == "constant" else 0.5,
        },
        "seed": task.recipe.meta.seed % 2**31,
        "shuffle": False,
        "epochs": 1,
        "max_steps_per_epoch": None,
        "batch_size": task.feed.micro_size,
        "gradient_accumulation_steps": task.feed.accumulation,
        "device": task.device.torch_name,
        "dtype": "bf16" if task.dtype == "bfloat16" else "fp32",
        "compile": False,
        "enable_activation_checkpointing": task.recomputes,
        "metric_logger": {"_component_": f"{RECIPE}.Steering"},
        "log_every_n_steps": 1,
        **({"save_adapter_weights_only": True} if train.adapter else {"optimizer_in_bwd": False}),
    }
    if isinstance(train.method, Dpo):
        loss = {"_component_": "torchtune.rlhf.loss.DPOLoss", "beta": train.method.beta}
        return config | {"loss": loss}
    chunked = {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"}
    return config | {"loss": chunked, "clip_grad_norm": settings.grad_clip or None}


def _model(task: TrainingTask) -> Config:
    sizes, train = architecture_of(task.model_config, task.recipe), task.recipe.train
    # With a factor of 1 Llama 3.2's is the plain Llama, and only it can tie the embeddings.
    family = "qwen2" if sizes.model_type == "qwen2" else "llama3_2"
    model: Config = {
        "_component_": f"torchtune.models.{family}.{'lora_' * bool(train.adapter)}{family}",
        "vocab_size": sizes.vocabulary,
        "num_layers": sizes.layers,
        "num_heads": sizes.heads,
        "num_kv_heads": sizes.groups,
        "embed_dim": sizes.width,
        "intermediate_dim": sizes.mlp_width,
        "max_seq_len": task.recipe.data.seq_len,
        "norm_eps": sizes.norm_epsilon,
        "rope_base": sizes.rope_base,
        "tie_word_embeddings": sizes.tied,
        **({} if family == "qwen2" else {"scale_factor": sizes.rope_factor}),
    }
    if adapter := train.adapter:
        attention = [name for name in ATTENTION_PROJECTIONS if name in task.modules]
        model |= {
            "lora_attn_modules": [name.replace("o_proj", "output_proj") for name in attention],
            "apply_lora_to_mlp": "up_proj" in task.modules,
            "lora_rank": adapter.r,
            "lora_alpha": adapter.alpha,
            "lora_dropout": adapter.dropout,
            "use_dora": isinstance(adapter, Dora),
            "quantize_base": isinstance(adapter, QLora),
        }
    return model


def weights(task: TrainingTask, folder: Path) -> dict[str, Tensor]:
    """Its own PEFT file is wrong for Qwen2, whose rows it reorders, and for DoRA's magnitudes."""
    if task.recipe.train.adapter is None:
        return read_tensors(folder)
    sizes, converted = architecture_of(task.model_config, task.recipe), {}
    for name, tensor in torch.load(folder / "adapter_model.pt", map_location="cpu").items():
        _, number, layer, part = re.split(r"layers\.(\d+)\.(\w+\.\w+)\.", name)
        is_rotated = layer in ("attn.q_proj", "attn.k_proj") and part != "lora_a.weight"
        if is_rotated and sizes.model_type != "qwen2":
            # Its Llama rotates neighbouring channels, and transformers' the two halves of a head.
            pairs = tensor.unflatten(0, (-1, sizes.head_width // 2, 2))
            tensor = pairs.transpose(1, 2).flatten(0, 2)
        converted[f"base_model.model.model.layers.{number}.{LAYERS[layer]}.{PARTS[part]}"] = tensor
    return converted


def command(task: TrainingTask, config: str) -> list[str]:
    recipe = f"{RECIPE.replace('.', '/')}.py"
    return [task.place.python, "-m", "torchtune._cli.tune", "run", recipe, "--config", config]


BACKEND = Backend(
    translate,
    command,
    snapshot=lambda task, step: task.work / SNAPSHOTS / f"epoch_{step}",
    weights=weights,
)
