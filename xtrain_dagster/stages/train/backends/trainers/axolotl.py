"""Axolotl."""

import sys

from xtrain_dagster.recipe.methods import Dora, Dpo, Kto, Orpo, QLora, Reinforcement
from xtrain_dagster.stages.train.backends.inside.orders import ROWS
from xtrain_dagster.stages.train.backends.task import (
    BASE,
    INSIDE,
    TOKENIZER,
    Backend,
    Config,
    TrainingTask,
)
from xtrain_dagster.stages.train.backends.trainers import arguments

PLUGIN = f"{INSIDE}.axolotl_plugin"
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")


def translate(task: TrainingTask) -> Config:
    recipe = task.recipe
    return {
        "plugins": [f"{PLUGIN}.Plugin"],
        "base_model": BASE,
        "tokenizer_config": TOKENIZER,
        "trust_remote_code": recipe.model.trust_remote_code,
        "attn_implementation": attention(task),
        "datasets": [{"path": ROWS}],
        "sequence_len": recipe.data.seq_len,
        "sample_packing": False,
        "pad_to_sequence_len": False,
        "micro_batch_size": task.feed.micro_size,
        "optimizer": arguments.optimizer_name(task),
        "lr_scheduler": arguments.schedule(task)[0],
        **arguments.common_arguments(task),
        **_adapter(task),
        **_objective(task),
        **_sharding(task),
    }


def attention(task: TrainingTask) -> str:
    asked = task.recipe.model.attn_implementation
    flash = task.device.kind != "cpu" and task.dtype != "float32" and "flash-attn" in task.versions
    return "sdpa" if asked == "flash_attention_2" and not flash else asked


def command(task: TrainingTask, config: str) -> list[str]:
    """What `axolotl train` runs for its launchers `python` and `torchrun`."""
    rank = [task.place.python, "-m", "axolotl.cli.train", config]
    if task.device.count == 1:
        return rank
    # xtrain's torchrun listens on loopback only. A container has no other address.
    own = [sys.executable, "-m", "xtrain_dagster.stages.train.ranks.agent", "0", "127.0.0.1", "0"]
    plain = [task.place.python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun = plain if task.place.image else own
    return [*torchrun, f"--nproc-per-node={task.device.count}", "--no-python", *rank]


def _adapter(task: TrainingTask) -> Config:
    method = task.recipe.train.method
    if (adapter := task.recipe.train.adapter) is None:
        return {}
    bits = method.quant_bits if isinstance(method, QLora) else None
    return {
        "adapter": "qlora" if bits == 4 else "lora",
        "load_in_4bit": bits == 4,
        "load_in_8bit": bits == 8,
        "lora_r": adapter.r,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "lora_target_modules": list(task.modules),
        "lora_target_parameters": list(task.parameters) or None,
        "peft_use_dora": isinstance(method, Dora),
        # They are Triton's, and Axolotl turns them on unless told.
        **dict.fromkeys(LORA_KERNELS if task.device.kind == "cpu" else (), False),
    }


def _objective(task: TrainingTask) -> Config:
    match method := task.recipe.train.method:
        case Dpo():
            settings: Config = {"rl_beta": method.beta, "dpo_loss_type": [method.loss_type]}
        case Orpo() | Kto():
            settings = {"rl_beta": method.beta}
        case Reinforcement():
            names = [f"{PLUGIN}.reward_{number}" for number in range(len(method.rewards))]
            settings = {"trl": {"reward_funcs": names, **arguments.reinforcement_arguments(method)}}
        case _:
            return {}
    name = "grpo" if isinstance(method, Reinforcement) else method.kind
    return {"rl": name, "trainer_cls": f"{PLUGIN}.{name}", **settings}


def _sharding(task: TrainingTask) -> Config:
    fsdp = task.recipe.train.fsdp
    if not fsdp.enabled or task.device.count == 1:
        return {}
    by_layer = {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": ",".join(task.layer_classes),
    }
    settings = {
        "offload_params": fsdp.cpu_offload,
        "reshard_after_forward": True,
        "state_dict_type": "FULL_STATE_DICT",
    }
    return {"fsdp_version": 2, "fsdp_config": settings | (by_layer if fsdp.auto_wrap else {})}


def variables(task: TrainingTask) -> dict[str, str]:
    """It makes Accelerate's state anew, where ranks on a CPU would each train alone."""
    return (
        {"ACCELERATE_USE_CPU": "true"}
        if task.device.kind == "cpu" and task.device.count > 1
        else {}
    )


BACKEND = Backend(translate, command, variables)
