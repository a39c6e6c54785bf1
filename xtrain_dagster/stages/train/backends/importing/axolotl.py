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
SAME_RENDERING = ("chat_template", "completion", "pretrain")
SOURCE_KEYS = {"name": "hf_config", "split": "split", "revision": "revision"}
ATTENTION = {
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}


def read_axolotl(reader: ConfigReader) -> None:
    shared.put_model(reader, "base_model", "revision_of_model")
    _model(reader)
    key = "datasets" if reader.take("datasets") else "pretraining_dataset"
    sets = [{"path": it} if isinstance(it, str) else it for it in shared.as_list(reader.take(key))]
    if not sets or not all(isinstance(each, dict) and each.get("path") for each in sets):
        raise reader.refuse("datasets", "each needs a path, and there must be one at least")
    shared.put_sources(reader, [_source(reader, each, key) for each in sets], key)
    _validation(reader)
    reader.copy("data.seq_len", "sequence_len", 512)
    reader.copy("data.packing", "sample_packing", False)
    overlong = {"drop": "drop", "truncate": "truncate"}
    reader.choose("data.overlong", "excess_length_strategy", overlong, "drop")
    reader.put("train.backend", "axolotl")
    is_text = key != "datasets" or all(each.get("type") == "completion" for each in sets)
    _method(reader, is_text=is_text)
    reader.choose("train.optimizer.name", "optimizer", shared.OPTIMIZERS, "adamw_torch_fused")
    reader.copy("train.optimizer.lr", "learning_rate")
    if share := reader.number("cosine_min_lr_ratio", 0):
        reader.put("train.optimizer.lr_min", share * reader.number("learning_rate", 1e-4))
    reader.choose("train.schedule.type", "lr_scheduler", shared.SCHEDULES, "cosine")
    shared.put_warmup(reader, "lr_scheduler", 0.0 if "warmup_steps" in reader.config else 0.03)
    reader.copy("train.batch.per_device", "micro_batch_size", 1)
    shared.put_optimization(reader, "num_epochs", 1)
    reader.put("train.gradient_checkpointing", bool(reader.take("gradient_checkpointing")))
    reader.put("train.train_on_input", reader.take("train_on_inputs") or None, "train_on_inputs")
    bf16, fp16 = reader.take("bf16", "auto"), reader.take("fp16")
    is_bfloat16 = bf16 is True or (bf16 and not fp16)
    reader.put("train.precision", "bfloat16" if is_bfloat16 else "float16" if fp16 else "float32")


def _model(reader: ConfigReader) -> None:
    # They name classes, which transformers finds by itself.
    for key in ("model_type", "type_of_model", "tokenizer_type"):
        reader.take(key)
    reader.copy("model.attn_implementation", "attn_implementation")
    for key, name in ATTENTION.items():
        if reader.take(key):
            reader.put("model.attn_implementation", name, key)
    if reader.config.get("chat_template") in ("tokenizer_default", "jinja"):
        reader.take("chat_template")
    reader.copy("model.chat_template", "chat_template_jinja")
    reader.copy("model.chat_template_kwargs", "chat_template_kwargs")


def _source(reader: ConfigReader, entry: dict[str, Any], key: str) -> Source:
    kind, path = entry.get("type"), str(entry["path"])
    given = entry | (kind if isinstance(kind, dict) else {})
    files = shared.as_list(entry.get("data_files"))
    if is_read := len(files) == 1 and bool(reader.existing(str(files[0]))):
        path = str(files[0])
    source = shared.source_at(reader, path, key)
    if source["source"] == "hf":
        source |= {ours: str(entry[name]) for name, ours in SOURCE_KEYS.items() if entry.get(name)}
    if columns := {ours: str(given[name]) for name, ours in COLUMNS.items() if given.get(name)}:
        source["columns"] = columns
    if given.get("system_prompt"):
        source["system_prompt"] = str(given["system_prompt"])
    if isinstance(kind, str) and kind.partition(".")[0] not in SAME_RENDERING:
        reason = f"rows are rendered with the model's chat template, not as {kind}"
        reader.leave(f"{key}.type", reason)
    known = {"path", "type", "ds_type", "system_prompt", *SOURCE_KEYS, *COLUMNS}
    for name in sorted(map(str, given.keys() - known - ({"data_files"} if is_read else set()))):
        if given.get(name):
            reader.leave(f"{key}.{name}", "a recipe's sources have no such setting")
    return source


def _validation(reader: ConfigReader) -> None:
    sets = shared.as_list(reader.take("test_datasets"))
    path = sets[0].get("path") if len(sets) == 1 and isinstance(sets[0], dict) else None
    if path and (found := reader.existing(str(path))):
        reader.put("data.eval_path", str(found), "test_datasets")
    elif sets:
        reader.leave("test_datasets", "data.eval_path takes one file, folder or glob that exists")
    shared.put_validation_share(reader, "val_set_size")


def _method(reader: ConfigReader, *, is_text: bool) -> None:
    for key in ("reward_model", "process_reward_model"):
        if reader.take(key):
            raise reader.refuse(key, "xtrain does not train reward models")
    objective = reader.one_of("rl", OBJECTIVES) if reader.take("rl") else None
    adapter = reader.one_of("adapter", ("lora", "qlora"))
    bits = next((n for n in (4, 8) if reader.config.get(f"load_in_{n}bit")), None)
    if objective:
        kind = OBJECTIVES[objective]
    else:
        kind = "cpt" if is_text else shared.supervised_kind(reader, adapter, bits, "peft_use_dora")
    trl = reader.take("trl", {})
    trl = dict(trl) if isinstance(trl, dict) else {}
    if kind == "grpo" and trl.pop("importance_sampling_level", None) == "sequence":
        kind = "gspo"
    shared.put_kind(reader, kind, bits, f"load_in_{bits}bit")
    if adapter:
        targets = reader.take("lora_target_modules")
        targets = [targets] if isinstance(targets, str) else shared.as_list(targets)
        if reader.take("lora_target_linear"):
            targets = ["all-linear", *targets]
        prefix = shared.adapter_section(kind)
        for name in ("r", "alpha", "dropout"):
            reader.copy(f"{prefix}.{name}", f"lora_{name}")
        reader.put(f"{prefix}.target_modules", targets or None, "lora_target_modules")
    if kind in ("dpo", "orpo", "kto"):
        for name in ("orpo_alpha", "dpo_beta", "rl_beta"):
            reader.copy("train.method.beta", name)
    if kind == "dpo":
        losses = shared.as_list(reader.take("dpo_loss_type", "ipo" if objective == "ipo" else None))
        loss = losses[0] if len(losses) == 1 else losses or None
        reader.put("train.method.loss_type", loss, "dpo_loss_type")
    if kind in ("grpo", "gspo"):
        _reinforcement(reader, trl, kind)
    for name in trl:
        reader.leave(f"trl.{name}", "a recipe has no such setting")


def _reinforcement(reader: ConfigReader, trl: dict[str, Any], kind: str) -> None:
    reader.put("train.method.num_generations", trl.pop("num_generations", 8), "trl.num_generations")
    tokens = trl.pop("max_completion_length", None)
    reader.put("train.method.max_completion_tokens", tokens, "trl.max_completion_length")
    if kind == "grpo":
        reader.put("train.method.kl_coef", trl.pop("beta", 0.0), "trl.beta")
    functions = shared.as_list(trl.pop("reward_funcs", None))
    weights = shared.as_list(trl.pop("reward_weights", None)) + [1.0] * len(functions)
    rewards = [
        {"name": ":".join(str(function).rsplit(".", 1)), "weight": weight}
        for function, weight in zip(functions, weights, strict=False)
    ]
    reader.put("train.method.rewards", rewards or None, "trl.reward_funcs")
