"""torchtune. It uses the general model builders, and not those for each size."""

import re
from pathlib import Path

import torch
from torch import Tensor

from xtrain_dagster.recipe.methods import ATTENTION_PROJECTIONS, Dora, Dpo, QLora
from xtrain_dagster.stages.train.backends.architecture import PEFT_LAYERS, architecture_of
from xtrain_dagster.stages.train.backends.inside.orders import BASE, ROWS, SNAPSHOTS
from xtrain_dagster.stages.train.backends.task import INSIDE, Config, TrainingTask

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


class TorchtuneTask(TrainingTask):
    def translate(self) -> Config:
        train, is_qwen = self.recipe.train, self.model_config["model_type"] == "qwen2"
        settings = train.optimizer
        optimizer: Config = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        if settings.name != "sgd":
            optimizer["betas"] = list(settings.betas)
        if settings.name == "adamw_torch_fused":
            optimizer["fused"] = True
        files = sorted(path.name for path in (self.work / BASE).glob("model*.safetensors"))
        config: Config = {
            "output_dir": SNAPSHOTS,
            "model": self._model(),
            "tokenizer": {"_component_": "types.SimpleNamespace", "pad_id": self.pad_id},
            "dataset": {"_component_": f"{RECIPE}.Rows", "path": ROWS},
            "checkpointer": {
                "_component_": "torchtune.training.FullModelHFCheckpointer",
                "checkpoint_dir": BASE,
                "checkpoint_files": files,
                "model_type": "QWEN2" if is_qwen else "LLAMA3_2",
                "output_dir": SNAPSHOTS,
            },
            "resume_from_checkpoint": False,
            "optimizer": {"_component_": OPTIMIZERS[settings.name], **optimizer},
            "lr_scheduler": {
                "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
                "num_warmup_steps": self.warmup,
                "num_cycles": 0.0 if train.schedule.type == "constant" else 0.5,
            },
            "seed": self.recipe.meta.seed % 2**31,
            "shuffle": False,
            "epochs": 1,
            "max_steps_per_epoch": None,
            "batch_size": self.feed.micro_size,
            "gradient_accumulation_steps": self.feed.accumulation,
            "device": self.device.torch_name,
            "dtype": "bf16" if self.dtype == "bfloat16" else "fp32",
            "compile": False,
            "enable_activation_checkpointing": self.recomputes,
            "metric_logger": {"_component_": f"{RECIPE}.Steering"},
            "log_every_n_steps": 1,
        }
        if train.adapter:
            config["save_adapter_weights_only"] = True
        else:
            config["optimizer_in_bwd"] = False
        if isinstance(train.method, Dpo):
            loss = {"_component_": "torchtune.rlhf.loss.DPOLoss", "beta": train.method.beta}
            return config | {"loss": loss}
        chunked = {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"}
        return config | {"loss": chunked, "clip_grad_norm": settings.grad_clip or None}

    def command(self, config: str) -> list[str]:
        recipe = f"{RECIPE.replace('.', '/')}.py"
        return [self.place.python, "-m", "torchtune._cli.tune", "run", recipe, "--config", config]

    def snapshot_folder(self, step: int) -> Path:
        return self.work / SNAPSHOTS / f"epoch_{step}"

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """Its PEFT file is wrong for Qwen2, whose rows it reorders, and for DoRA's magnitudes."""
        if self.recipe.train.adapter is None:
            return super().read_weights(folder)
        sizes, converted = architecture_of(self.model_config, self.recipe), {}
        for name, tensor in torch.load(folder / "adapter_model.pt", map_location="cpu").items():
            _, number, layer, part = re.split(r"layers\.(\d+)\.(\w+\.\w+)\.", name)
            is_rotated = layer in ("attn.q_proj", "attn.k_proj") and part != "lora_a.weight"
            if is_rotated and sizes.model_type != "qwen2":
                # Its Llama rotates neighbouring channels, and transformers' a head's two halves.
                pairs = tensor.unflatten(0, (-1, sizes.head_width // 2, 2))
                tensor = pairs.transpose(1, 2).flatten(0, 2)
            converted[f"{PEFT_LAYERS}.{number}.{LAYERS[layer]}.{PARTS[part]}"] = tensor
        return converted

    def _model(self) -> Config:
        sizes, train = architecture_of(self.model_config, self.recipe), self.recipe.train
        # With a factor of 1 Llama 3.2's is the plain Llama, and only it can tie the embeddings.
        family = "qwen2" if sizes.model_type == "qwen2" else "llama3_2"
        builder = f"lora_{family}" if train.adapter else family
        model: Config = {
            "_component_": f"torchtune.models.{family}.{builder}",
            "vocab_size": sizes.vocabulary,
            "num_layers": sizes.layers,
            "num_heads": sizes.heads,
            "num_kv_heads": sizes.groups,
            "embed_dim": sizes.width,
            "intermediate_dim": sizes.mlp_width,
            "max_seq_len": self.recipe.data.seq_len,
            "norm_eps": sizes.norm_epsilon,
            "rope_base": sizes.rope_base,
            "tie_word_embeddings": sizes.tied,
            **({} if family == "qwen2" else {"scale_factor": sizes.rope_factor}),
        }
        if adapter := train.adapter:
            attention = [name for name in ATTENTION_PROJECTIONS if name in self.modules]
            model |= {
                "lora_attn_modules": [name.replace("o_proj", "output_proj") for name in attention],
                "apply_lora_to_mlp": "up_proj" in self.modules,
                "lora_rank": adapter.r,
                "lora_alpha": adapter.alpha,
                "lora_dropout": adapter.dropout,
                "use_dora": isinstance(adapter, Dora),
                "quantize_base": isinstance(adapter, QLora),
            }
        return model
