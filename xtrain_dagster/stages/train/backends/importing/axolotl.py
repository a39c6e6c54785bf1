"""Reading an Axolotl configuration."""

from typing import Any

from xtrain_dagster.stages.train.backends.importing import shared
from xtrain_dagster.stages.train.backends.importing.reading import ConfigReader
from xtrain_dagster.stages.train.backends.importing.shared import Source

OBJECTIVES = {"dpo": "dpo", "ipo": "dpo", "orpo": "orpo", "kto": "kto", "grpo": "grpo"}
COLUMNS = {
    "field_messages": "messages",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "output",
    "field_completion": "output",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_label": "label",
    "field": "text",
    "text_column": "text",
}
SOURCE_KEYS = {"name": "hf_config", "split": "split", "revision": "revision"}
ATTENTION = {
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}


def read_axolotl(reading: ConfigReader) -> None:
    shared.put_model(reading, "base_model", "revision_of_model")
    _model(reading)
    key = "datasets" if reading.take("datasets") else "pretraining_dataset"
    sets = [{"path": it} if isinstance(it, str) else it for it in shared.as_list(reading.take(key))]
    if not sets or not all(isinstance(each, dict) and each.get("path") for each in sets):
        raise reading.refuse("datasets", "each needs a path, and there must be one at least")
    shared.put_sources(reading, [_source(reading, each, key) for each in sets], key)
    _validation(reading)
    reading.copy("data.seq_len", "sequence_len", 512)
    reading.copy("data.packing", "sample_packing", False)
    overlong = {"drop": "drop", "truncate": "truncate"}
    reading.choose("data.overlong", "excess_length_strategy", overlong, "drop")
    reading.put("train.backend", "axolotl")
    is_text = key != "datasets" or all(each.get("type") == "completion" for each in sets)
    _method(reading, is_text=is_text)
    reading.choose("train.optimizer.name", "optimizer", shared.OPTIMIZERS, "adamw_torch_fused")
    reading.copy("train.optimizer.lr", "learning_rate")
    if share := reading.number("cosine_min_lr_ratio", 0):
        reading.put("train.optimizer.lr_min", share * reading.number("learning_rate", 1e-4))
    reading.choose("train.schedule.type", "lr_scheduler", shared.SCHEDULES, "cosine")
    shared.put_warmup(reading, "lr_scheduler", 0.0 if "warmup_steps" in reading.config else 0.03)
    reading.copy("train.batch.per_device", "micro_batch_size", 1)
    shared.put_optimization(reading, "num_epochs", 1)
    reading.put("train.gradient_checkpointing", bool(reading.take("gradient_checkpointing")))
    reading.put("train.train_on_input", reading.take("train_on_inputs") or None, "train_on_inputs")
    brain, half = reading.take("bf16", "auto"), reading.take("fp16")
    is_bfloat16 = brain is True or (brain and not half)
    reading.put("train.precision", "bfloat16" if is_bfloat16 else "float16" if half else "float32")


def _model(reading: ConfigReader) -> None:
    # They name classes, which transformers finds by itself.
    for key in ("model_type", "type_of_model", "tokenizer_type"):
        reading.take(key)
    reading.copy("model.attn_implementation", "attn_implementation")
    for key, name in ATTENTION.items():
        if reading.take(key):
            reading.put("model.attn_implementation", name, key)
    if reading.config.get("chat_template") in ("tokenizer_default", "jinja"):
        reading.take("chat_template")
    reading.copy("model.chat_template", "chat_template_jinja")
    reading.copy("model.chat_template_kwargs", "chat_template_kwargs")


def _source(reading: ConfigReader, entry: dict[str, Any], key: str) -> Source:
    kind, path = entry.get("type"), str(entry["path"])
    given = entry | (kind if isinstance(kind, dict) else {})
    files = shared.as_list(entry.get("data_files"))
    if is_read := len(files) == 1 and bool(reading.existing(str(files[0]))):
        path = str(files[0])
    source = shared.source_at(reading, path, key)
    if source["source"] == "hf":
        source |= {ours: str(entry[name]) for name, ours in SOURCE_KEYS.items() if entry.get(name)}
    if columns := {ours: str(given[name]) for name, ours in COLUMNS.items() if given.get(name)}:
        source["columns"] = columns
    if given.get("system_prompt"):
        source["system_prompt"] = str(given["system_prompt"])
    if isinstance(kind, str) and kind.partition(".")[0] not in (
        "chat_template",
        "completion",
        "pretrain",
    ):
        reading.leave(
            f"{key}.type", f"rows are rendered with the model's chat template, not as {kind}"
        )
    known = {"path", "type", "ds_type", "system_prompt", *SOURCE_KEYS, *COLUMNS}
    for name in sorted(map(str, given.keys() - known - ({"data_files"} if is_read else set()))):
        if given.get(name):
            reading.leave(f"{key}.{name}", "a recipe's sources have no such setting")
    return source


def _validation(reading: ConfigReader) -> None:
    sets = shared.as_list(reading.take("test_datasets"))
    path = sets[0].get("path") if len(sets) == 1 and isinstance(sets[0], dict) else None
    if path and (found := reading.existing(str(path))):
        reading.put("data.eval_path", str(found), "test_datasets")
    elif sets:
        reading.leave("test_datasets", "data.eval_path takes one file, folder or glob that exists")
    shared.put_validation_share(reading, "val_set_size")


def _method(reading: ConfigReader, *, is_text: bool) -> None:
    objective, adapter = reading.take("rl"), reading.take("adapter")
    for key in ("reward_model", "process_reward_model"):
        if reading.take(key):
            raise reading.refuse(key, "xtrain does not train reward models")
    if objective and str(objective) not in OBJECTIVES:
        raise reading.refuse("rl", f"xtrain has no {objective}. It has {', '.join(OBJECTIVES)}")
    if adapter not in (None, "lora", "qlora"):
        raise reading.refuse("adapter", f"xtrain has no {adapter}. It has lora and qlora")
    bits = next((n for n in (4, 8) if reading.config.get(f"load_in_{n}bit")), None)
    kind = OBJECTIVES[objective] if objective else "cpt" if is_text else None
    kind = kind or shared.supervised_kind(reading, adapter, bits, "peft_use_dora")
    if kind == "qlora":
        reading.take(f"load_in_{bits}bit")
    elif bits:
        reading.leave(
            f"load_in_{bits}bit", f"only qlora quantizes the base model, and this is {kind}"
        )
    trl = reading.take("trl", {})
    trl = dict(trl) if isinstance(trl, dict) else {}
    if kind == "grpo" and trl.pop("importance_sampling_level", None) == "sequence":
        kind = "gspo"
    reading.put("train.method.kind", kind)
    reading.put("train.method.quant_bits", bits if kind == "qlora" else None)
    if adapter:
        targets = reading.take("lora_target_modules")
        targets = [targets] if isinstance(targets, str) else shared.as_list(targets)
        targets = ["all-linear"] * bool(reading.take("lora_target_linear")) + targets
        fields = {
            name: (reading.take(f"lora_{name}"), f"lora_{name}")
            for name in ("r", "alpha", "dropout")
        }
        shared.put_adapter(
            reading, kind, fields | {"target_modules": (targets or None, "lora_target_modules")}
        )
    if kind in ("dpo", "orpo", "kto"):
        names = ("orpo_alpha", "dpo_beta", "rl_beta")
        for name in names:
            reading.copy("train.method.beta", name)
    if kind == "dpo" and (
        losses := shared.as_list(
            reading.take("dpo_loss_type", "ipo" if objective == "ipo" else None)
        )
    ):
        reading.put(
            "train.method.loss_type", losses[0] if len(losses) == 1 else losses, "dpo_loss_type"
        )
    if kind in ("grpo", "gspo"):
        _reinforcement(reading, trl, kind)
    for name in trl:
        reading.leave(f"trl.{name}", "a recipe has no such setting")


def _reinforcement(reading: ConfigReader, trl: dict[str, Any], kind: str) -> None:
    reading.put(
        "train.method.num_generations", trl.pop("num_generations", 8), "trl.num_generations"
    )
    tokens = trl.pop("max_completion_length", None)
    reading.put("train.method.max_completion_tokens", tokens, "trl.max_completion_length")
    if kind == "grpo":
        reading.put("train.method.kl_coef", trl.pop("beta", 0.0), "trl.beta")
    names = [
        ":".join(str(name).rsplit(".", 1)) for name in shared.as_list(trl.pop("reward_funcs", None))
    ]
    weights = shared.as_list(trl.pop("reward_weights", None)) + [1.0] * len(names)
    rewards = [
        {"name": name, "weight": weight} for name, weight in zip(names, weights, strict=False)
    ]
    reading.put("train.method.rewards", rewards or None, "trl.reward_funcs")
