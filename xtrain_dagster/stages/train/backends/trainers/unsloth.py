"""Unsloth. Its configuration is the arguments of its two calls, and of TRL's trainer."""

from xtrain_dagster.recipe.methods import Dora, Dpo, Kto, Orpo, QLora, Reinforcement
from xtrain_dagster.stages.train.backends.task import (
    BASE,
    INSIDE,
    TOKENIZER,
    Backend,
    Config,
    TrainingTask,
)
from xtrain_dagster.stages.train.backends.trainers import arguments


def translate(task: TrainingTask) -> Config:
    recipe, adapter, method = task.recipe, task.recipe.train.adapter, task.recipe.train.method
    bits = method.quant_bits if isinstance(method, QLora) else None
    common = arguments.common_arguments(task)
    shared = {
        "use_gradient_checkpointing": "unsloth" if task.recomputes else False,
        "random_state": common["seed"],
    }
    config: Config = {
        "from_pretrained": {
            "model_name": BASE,
            "tokenizer_name": TOKENIZER,
            "use_exact_model_name": True,
            "fix_tokenizer": False,
            "trust_remote_code": recipe.model.trust_remote_code,
            "max_seq_length": recipe.data.seq_len + getattr(method, "max_completion_tokens", 0),
            "dtype": task.dtype,
            "load_in_4bit": bits == 4,
            "load_in_8bit": bits == 8,
            "full_finetuning": adapter is None,
            **shared,
        }
    }
    if adapter:
        config["get_peft_model"] = {
            "r": adapter.r,
            "lora_alpha": adapter.alpha,
            "lora_dropout": adapter.dropout,
            "target_modules": list(task.modules),
            "target_parameters": list(task.parameters) or None,
            "use_dora": isinstance(method, Dora),
            **shared,
        }
    trainer, settings = _objective(task)
    own = {
        "per_device_train_batch_size": task.feed.micro_size,
        "optim": arguments.optimizer_name(task),
        "lr_scheduler_type": arguments.schedule(task)[0],
        "report_to": "none",
    }
    return config | {"trainer": trainer, "args": own | common | settings}


def _objective(task: TrainingTask) -> tuple[str, Config]:
    length = {"max_length": task.recipe.data.seq_len}
    match method := task.recipe.train.method:
        case Dpo():
            return "trl:DPOTrainer", {
                "beta": method.beta,
                "loss_type": [method.loss_type],
                **length,
            }
        case Orpo():
            return "trl.experimental.orpo:ORPOTrainer", {"beta": method.beta, **length}
        case Kto():
            return "trl:KTOTrainer", {"beta": method.beta, **length}
        case Reinforcement():
            return "trl:GRPOTrainer", arguments.reinforcement_arguments(method)
        case _:
            as_they_are = {"packing": False, "padding_free": False, **length}
            return "trl:SFTTrainer", as_they_are | {
                "dataset_kwargs": {"skip_prepare_dataset": True}
            }


def variables(task: TrainingTask) -> dict[str, str]:
    """Left to itself, it trains on the CPU when it finds no card."""
    return {
        "UNSLOTH_FORCE_CPU" if task.device.kind == "cpu" else "UNSLOTH_DISABLE_CPU_FALLBACK": "1"
    }


BACKEND = Backend(
    translate,
    lambda task, config: [task.place.python, "-m", f"{INSIDE}.unsloth_script", config],
    variables,
)
