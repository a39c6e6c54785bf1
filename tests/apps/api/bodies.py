"""Requests as the two clients send them, and the files that they name."""

import copy
import json
import shutil

from tests.tiny import TOPICS, topic_rows, write_jsonl

ROWS = topic_rows(80)
LORA = {
    "lora_attn_modules": ["q_proj", "output_proj"],
    "apply_lora_to_mlp": False,
    "apply_lora_to_output": False,
    "rank": 8,
    "alpha": 16,
}
REWARDS = {"reward_scale": 1.0, "reward_clip": 5.0, "epsilon": 0.1, "gamma": 0.99}


def turns(row):
    return [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": row["completion"]},
    ]


def dialogs(rows):
    """As Llama Stack's torchtune trainer reads them: the turns as JSON inside a string."""
    return [{"dialog": json.dumps(turns(row))} for row in rows]


def pairs(rows):
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": next(topic for topic in TOPICS if topic != row["completion"]),
        }
        for row in rows
    ]


def stock(root, model=None):
    write_jsonl(root / "train.jsonl", dialogs(ROWS[:64]))
    write_jsonl(root / "val.jsonl", dialogs(ROWS[64:]))
    write_jsonl(root / "pairs.jsonl", pairs(ROWS[:32]))
    write_jsonl(root / "val-pairs.jsonl", pairs(ROWS[64:]))
    if model:
        shutil.copytree(model, root / "tiny", dirs_exist_ok=True)
    else:
        (root / "tiny").mkdir()
        (root / "tiny" / "config.json").write_text("{}")
    return root


def changed(body, changes):
    """`changes` are dotted names. Ellipsis removes one."""
    body = copy.deepcopy(body)
    for name, value in (changes or {}).items():
        *parents, last = name.split(".")
        section = body
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
        if value is ...:
            del section[last]
    return body


def classic_sft(root, changes=None):
    def dataset(name):
        return {"columns": {"dialog": "dialog"}, "content_url": (root / name).as_uri()}

    body = {
        "job_uuid": "j1",
        "model": "tiny",
        "algorithm": "lora",
        "algorithm_config": LORA,
        "dataset": dataset("train.jsonl"),
        "validation_dataset": dataset("val.jsonl"),
        "hyperparam_search_config": {},
        "logger_config": {},
        "optimizer_config": {
            "optimizer_type": "adamw",
            "lr": 0.01,
            "lr_min": 0.001,
            "weight_decay": 0.01,
        },
        "training_config": {
            "n_epochs": 2,
            "batch_size": 8,
            "shuffle": True,
            "n_iters": 12,
            "enable_activation_checkpointing": False,
            "memory_efficient_fsdp_wrap": False,
            "fsdp_cpu_offload": False,
        },
    }
    return changed(body, changes)


def classic_dpo(root, model, changes=None):
    def dataset(name):
        columns = dict.fromkeys(("prompt", "chosen", "rejected"), "text")
        return {"columns": columns, "content_url": (root / name).as_uri()}

    own = {
        "job_uuid": "dpo",
        "model": ...,
        "finetuned_model": model,
        "algorithm": "dpo",
        "algorithm_config": REWARDS,
        "dataset": dataset("pairs.jsonl"),
        "validation_dataset": dataset("val-pairs.jsonl"),
        "optimizer_config.lr": 0.001,
        "optimizer_config.lr_min": 0.0,
        "training_config.n_iters": 4,
    }
    return changed(classic_sft(root, own), changes)


def v1_sft(changes=None):
    body = {
        "job_uuid": "j1",
        "model": "tiny",
        "algorithm_config": {**LORA, "type": "LoRA"},
        "hyperparam_search_config": {},
        "logger_config": {},
        "training_config": {
            "n_epochs": 2,
            "max_steps_per_epoch": 5,
            "gradient_accumulation_steps": 1,
            "data_config": {
                "dataset_id": "d1",
                "batch_size": 8,
                "shuffle": True,
                "data_format": "dialog",
            },
            "optimizer_config": {
                "optimizer_type": "adamw",
                "lr": 0.01,
                "weight_decay": 0.01,
                "num_warmup_steps": 2,
            },
        },
    }
    return changed(body, changes)


def v1_dpo(model, changes=None):
    own = {
        "job_uuid": "dpo",
        "model": ...,
        "finetuned_model": model,
        "algorithm_config": REWARDS,
        "training_config.n_epochs": 1,
        "training_config.data_config.dataset_id": "pairs",
        "training_config.optimizer_config.lr": 0.001,
    }
    return changed(v1_sft(own), changes)


def rows_dataset(identifier, rows):
    source = {"type": "rows", "rows": rows}
    return {"dataset_id": identifier, "purpose": "post-training/messages", "source": source}


def uri_dataset(identifier, uri):
    return rows_dataset(identifier, []) | {"source": {"type": "uri", "uri": uri}}
