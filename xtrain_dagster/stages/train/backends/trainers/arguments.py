"""Settings under the names that transformers gives them, which Axolotl and Unsloth share."""

import math

from xtrain_dagster.recipe.methods import Grpo, Reinforcement
from xtrain_dagster.stages.train.backends.inside.orders import STATES
from xtrain_dagster.stages.train.backends.task import Config, TrainingTask
from xtrain_dagster.stages.train.optimizer import WSD_DECAY_SHARE

OPTIMIZERS = {"adamw_8bit": "adamw_bnb_8bit", "lion": "lion_32bit"}


def common_arguments(task: TrainingTask) -> Config:
    optimizer = task.recipe.train.optimizer
    resumed = {"resume_from_checkpoint": f"{STATES}/checkpoint-{task.start}"} if task.start else {}
    return {
        "output_dir": STATES,
        "seed": task.recipe.meta.seed % 2**32,
        "max_steps": task.total,
        "gradient_accumulation_steps": task.feed.accumulation,
        "learning_rate": optimizer.lr,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.grad_clip,
        "warmup_steps": task.warmup,
        "lr_scheduler_kwargs": schedule(task)[1],
        "bf16": task.dtype == "bfloat16",
        "fp16": task.dtype == "float16",
        "gradient_checkpointing": task.recomputes,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "logging_steps": 1,
        "save_strategy": "no",  # xtrain's callback asks for each save.
        "remove_unused_columns": False,
        **resumed,
    }


def optimizer_name(task: TrainingTask) -> str:
    name = task.recipe.train.optimizer.name
    return OPTIMIZERS.get(name, name)


def schedule(task: TrainingTask) -> tuple[str, Config]:
    optimizer = task.recipe.train.optimizer
    match task.recipe.train.schedule.type, optimizer.lr_min:
        case "constant", _:
            return "constant_with_warmup", {}  # Plain `constant` drops the warm-up.
        case "wsd", floor:
            decay = {"num_decay_steps": decay_steps(task), "min_lr_ratio": floor / optimizer.lr}
            return "warmup_stable_decay", decay
        case "cosine", floor if floor:
            return "cosine_with_min_lr", {"min_lr": floor}
        case "linear", floor if 0 < floor < optimizer.lr:
            return "polynomial", {"lr_end": floor, "power": 1.0}
        case "linear", floor if floor:
            return "constant_with_warmup", {}
        case name, _:
            return name, {}


def decay_steps(task: TrainingTask) -> int:
    """Of `wsd`."""
    return max(0, min(task.total - task.warmup, math.ceil(task.total * WSD_DECAY_SHARE) + 1))


def reinforcement_arguments(method: Reinforcement) -> Config:
    by_reply = {"importance_sampling_level": "sequence", "loss_type": "grpo"}
    return {
        "num_generations": method.num_generations,
        "max_completion_length": method.max_completion_tokens,
        "reward_weights": [reward.weight for reward in method.rewards],
        **({"beta": method.kl_coef} if isinstance(method, Grpo) else {"beta": 0.0, **by_reply}),
    }
