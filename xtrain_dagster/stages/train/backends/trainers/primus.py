"""Primus, with its own Megatron-LM trainer for supervised fine-tuning. It runs none of our code."""

import json
import math
import os
import re
from pathlib import Path

import numpy as np

from xtrain_dagster.base.ports import free_port
from xtrain_dagster.releases.release import Parent
from xtrain_dagster.stages.train.backends.architecture import architecture_of
from xtrain_dagster.stages.train.backends.container import IN_CONTAINER
from xtrain_dagster.stages.train.backends.inside.orders import BASE, STATES, TOKENIZER, Event
from xtrain_dagster.stages.train.backends.task import Config, TrainingTask
from xtrain_dagster.stages.train.backends.trainers import megatron
from xtrain_dagster.stages.train.backends.trainers.arguments import decay_steps
from xtrain_dagster.stages.train.environment import VISIBILITY

DATA = "data"
EXPERIMENT = {"work_group": "xtrain", "user_name": "xtrain", "exp_name": "run"}
CHECKOUT = "/workspace/Primus"
"""In AMD's image."""
LENGTH_MULTIPLE = 128
FUSED = {
    "q_proj": "linear_qkv",
    "o_proj": "linear_proj",
    "up_proj": "linear_fc1",
    "down_proj": "linear_fc2",
}
FIGURES = {"lm loss": "loss", "learning rate": "learning_rate", "grad norm": "grad_norm"}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class PrimusTask(TrainingTask):
    @property
    def root(self) -> Path:
        """The work folder as the program sees it."""
        return IN_CONTAINER if self.place.image else self.work

    @property
    def resumes(self) -> bool:
        """Under LoRA it loads the base model in a way that sets the step back to 0."""
        return self.recipe.train.adapter is None

    def translate(self) -> Config:
        recipe, root = self.recipe, self.root
        optimizer, schedule = recipe.train.optimizer, recipe.train.schedule
        micro, rows, length = self._shape()
        overrides = {
            "stage": "sft",
            "hf_path": str(root / BASE),
            "tokenizer_type": "HuggingFaceTokenizer",
            "tokenizer_model": str(root / TOKENIZER),
            "trust_remote_code": recipe.model.trust_remote_code,
            **self._model(),
            "lora": self._lora(),
            "sft_dataset_name": str(root / DATA),
            "dataloader_type": "single",  # In the file's order.
            "num_workers": 1,
            "seq_length": length,
            "max_position_embeddings": length,
            "micro_batch_size": micro,
            "global_batch_size": rows,
            "calculate_per_token_loss": True,
            "train_iters": self.total,
            "eval_iters": 0,
            "seed": recipe.meta.seed % 2**31 or 2**31,  # Megatron refuses 0.
            "lr": optimizer.lr,
            "min_lr": optimizer.lr_min,
            "lr_decay_style": "WSD" if schedule.type == "wsd" else schedule.type,
            "lr_decay_iters": max(self.total, self.warmup + 1),
            "lr_warmup_iters": self.warmup,
            "lr_wsd_decay_style": "cosine",
            "lr_wsd_decay_iters": max(1, decay_steps(self)) if schedule.type == "wsd" else None,
            "weight_decay": optimizer.weight_decay,
            "adam_beta1": optimizer.betas[0],
            "adam_beta2": optimizer.betas[1],
            "clip_grad": optimizer.grad_clip,
            "bf16": True,
            "fp8": "e4m3" if recipe.train.precision == "fp8_e4m3" else None,
            "recompute_granularity": "full" if self.recomputes else None,
            "recompute_method": "uniform" if self.recomputes else None,
            "recompute_num_layers": 1 if self.recomputes else None,
            "sequence_parallel": False,
            "gradient_accumulation_fusion": False,
            "ckpt_format": "torch_dist",
            "save": str(_saves(root)),
            "save_interval": self._interval(),
            "no_save_optim": not self.resumes or None,
            "exit_signal_handler": True,
            "load": str(_saves(root)) if self.start else None,
            "ckpt_step": self.start or None,
            "finetune": not self.start,
            "log_interval": 1,
            "stderr_sink_level": "DEBUG",  # Megatron's lines come at this level.
            "enable_one_logger": False,
            **dict.fromkeys(("disable_wandb", "disable_mlflow", "disable_tensorboard"), True),
        }
        module = {
            "framework": "megatron",
            "config": "sft_trainer.yaml",
            "model": "language_model.yaml",
        }
        modules = {"post_trainer": module | {"overrides": overrides}}
        return {**EXPERIMENT, "workspace": str(root / STATES), "modules": modules}

    def command(self, config: str) -> list[str]:
        in_image = ["sh", "-c", f'cd {CHECKOUT} && exec runner/primus-cli "$@"', "primus-cli"]
        launcher = in_image if self.place.image else ["primus-cli"]
        direct = ["direct", "--log_file", str(self.root / "primus.log")]
        train = ["train", "posttrain", "--config", str(self.root / config)]
        return [*launcher, *direct, "--", *train]

    def variables(self) -> dict[str, str]:
        return {
            "GPUS_PER_NODE": str(self.device.count),
            "NNODES": "1",
            "NODE_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "DATA_PATH": str(self.root / DATA),  # For the base model in Megatron's format.
            "PRIMUS_SKIP_PIP": "1",
            "PRIMUS_AUTO_DEPS_SYNC": "0",
            **_lease(),
        }

    def prepare(self, parent: Parent | None, seconds_used: float) -> None:
        """The one tokenized form that it reads. Rows with no loss fill a short step."""
        (_, size, length), table = self._shape(), self.feed.table

        def sample(ids: list[int], mask: list[bool]) -> Config:
            padded = np.array(ids + [self.pad_id] * (length - len(ids)), np.int32)
            trained = np.pad(np.array(mask, bool), (0, length - len(mask)))
            return {"input_ids": padded, "loss_mask": trained, "seq_start_id": [0]}

        columns = zip(table["input_ids"], table["loss_mask"], strict=True)
        samples = [sample(ids.as_py(), mask.as_py()) for ids, mask in columns]
        filler = sample([], [])
        ordered = [
            samples[rows[place]] if place < len(rows) else filler
            for rows in self.feed.steps
            for place in range(size)
        ]
        folder = self.work / DATA
        folder.mkdir(exist_ok=True)
        np.save(folder / "train.npy", np.array(ordered, object))
        lengths = {
            "max_samples_per_bin": 1,
            "dataset_max_seqlen": length,
            "min_packed_seqlen": length,
        }
        (folder / "packed_metadata.jsonl").write_text(json.dumps([lengths]), encoding="utf-8")

    @staticmethod
    def read_event(line: str) -> Event | None:
        line = COLOURS.sub("", line)
        if "[before the start of training step]" in line:
            return Event("ready")
        if found := re.search(r"(saving|successfully saved) checkpoint \w+ iteration +(\d+)", line):
            return Event("saving" if found[1] == "saving" else "saved", int(found[2]))
        if not (found := re.search(r"\biteration +(\d+)/ *\d+ \|", line)):
            return None
        pairs = re.findall(r"\| ([a-z ]+): +([-+.\w]+) ", line)
        figures = {FIGURES[name]: float(value) for name, value in pairs if name in FIGURES}
        # Megatron leaves out a loss that is not a number.
        return Event("step", int(found[1]), {"loss": math.nan} | figures)

    def snapshot_steps(self) -> list[int]:
        every, kept = self._interval(), super().snapshot_steps()
        return sorted({min(self.total, math.ceil(step / every) * every) for step in kept})

    def snapshot_folder(self, step: int) -> Path:
        return _saves(self.work) / f"iter_{step:07d}"

    def state_folder(self, step: int) -> Path:
        return self.snapshot_folder(step)

    def read_weights(self, folder: Path) -> Config:
        sizes = architecture_of(self.model_config, self.recipe)
        if self.recipe.train.adapter:
            return megatron.to_peft(megatron.read_checkpoint(folder, adapted=True), sizes)
        return megatron.to_transformers(megatron.read_checkpoint(folder, adapted=False), sizes)

    def _model(self) -> Config:
        sizes = architecture_of(self.model_config, self.recipe)
        return {
            "num_layers": sizes.layers,
            "hidden_size": sizes.width,
            "ffn_hidden_size": sizes.mlp_width,
            "num_attention_heads": sizes.heads,
            "group_query_attention": True,
            "num_query_groups": sizes.groups,
            "kv_channels": sizes.head_width,
            "qk_layernorm": sizes.model_type == "qwen3",
            "normalization": "RMSNorm",
            "norm_epsilon": sizes.norm_epsilon,
            "swiglu": True,
            "add_bias_linear": False,
            "position_embedding_type": "rope",
            "rotary_base": int(sizes.rope_base),
            "use_rope_scaling": sizes.rope_factor != 1,
            "rope_scaling_factor": float(sizes.rope_factor),
            "untie_embeddings_and_output_weights": not sizes.tied,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
        }

    def _lora(self) -> Config:
        if (adapter := self.recipe.train.adapter) is None:
            return {"enabled": False}
        targets = [fused for name, fused in FUSED.items() if name in self.modules]
        sizes = {"dim": adapter.r, "alpha": adapter.alpha, "dropout": adapter.dropout}
        return {"enabled": True, **sizes, "target_modules": targets}

    def _shape(self) -> tuple[int, int, int]:
        """Rows in a micro-batch, rows in a step and tokens in a row: Megatron fixes all three."""
        length = math.ceil(max(self.feed.lengths) / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        most, devices = max(map(len, self.feed.steps)), self.device.count
        micro = self.recipe.train.batch.per_device
        if self.recipe.data.packing:
            micro *= max(1, self.recipe.data.seq_len // length)
        micro = min(micro, math.ceil(most / devices))
        return micro, math.ceil(most / (micro * devices)) * micro * devices, length

    def _interval(self) -> int:
        return self.recipe.train.save_steps or math.ceil(self.total / 4)


def _lease() -> dict[str, str]:
    """Primus overwrites HIP_VISIBLE_DEVICES, so the lease goes into ROCR_VISIBLE_DEVICES."""
    if not (leased := os.environ.get("HIP_VISIBLE_DEVICES")):
        return {}
    cards = leased.split(",")
    if before := os.environ.get("ROCR_VISIBLE_DEVICES"):
        cards = [before.split(",")[int(card)] if card.isdecimal() else card for card in cards]
    first = ",".join(map(str, range(len(cards))))
    inner = {name: first for name in VISIBILITY if name in os.environ}
    return inner | {"ROCR_VISIBLE_DEVICES": ",".join(cards)}


def _saves(root: Path) -> Path:
    """It saves here whatever it is told."""
    return root.joinpath(STATES, *EXPERIMENT.values(), "checkpoints")
