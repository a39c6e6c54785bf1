"""Reading a LLaMA-Factory configuration, and the `dataset_info.json` that it relies on."""

import json
from typing import Any

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.stages.train.backends.importing import shared
from xtrain_dagster.stages.train.backends.importing.reading import ConfigReader
from xtrain_dagster.stages.train.backends.importing.shared import Source

CATALOG = "dataset_info.json"
STAGES = {"sft": None, "pt": "cpt", "dpo": "dpo", "kto": "kto"}
COLUMNS = {
    **{name: name for name in ("prompt", "messages", "system", "chosen", "rejected")},
    "query": "input",
    "response": "output",
    "kto_tag": "label",
}
ATTENTION = {"auto": None, "fa2": "flash_attention_2", "sdpa": "sdpa", "disabled": "eager"}


def read_llama_factory(reading: ConfigReader) -> None:
    shared.put_model(reading, "model_name_or_path", "model_revision")
    reading.choose("model.attn_implementation", "flash_attn", ATTENTION, "auto")
    if (thinking := reading.take("enable_thinking")) is not None:
        reading.put("model.chat_template_kwargs", {"enable_thinking": thinking}, "enable_thinking")
    if str(stage := reading.take("stage", "sft")) not in STAGES:
        raise reading.refuse("stage", f"xtrain has no {stage}. It has {', '.join(STAGES)}")
    if not (names := shared.as_list(reading.take("dataset"))):
        raise reading.refuse("dataset", "a run needs one")
    shared.put_sources(
        reading, [_source(reading, str(name), "dataset") for name in names], "dataset"
    )
    _validation(reading)
    reading.copy("data.max_samples", "max_samples")
    reading.copy("data.system_prompt", "default_system")
    reading.copy("data.seq_len", "cutoff_len", 2048)
    packs = reading.take("packing", stage == "pt"), reading.take("neat_packing")
    reading.put("data.packing", any(packs))
    reading.put("train.backend", "trl_local")
    _method(reading, STAGES[stage])
    reading.choose("train.optimizer.name", "optim", shared.OPTIMIZERS, "adamw_torch_fused")
    reading.copy("train.optimizer.lr", "learning_rate", 5e-5)
    reading.choose("train.schedule.type", "lr_scheduler_type", shared.SCHEDULES, "linear")
    shared.put_warmup(reading, "lr_scheduler_type", 0.0)
    reading.copy("train.batch.per_device", "per_device_train_batch_size", 8)
    shared.put_optimization(reading, "num_train_epochs", 3)
    reading.put("train.train_on_input", reading.take("train_on_prompt") or None, "train_on_prompt")
    if reading.take("disable_gradient_checkpointing"):
        reading.put("train.gradient_checkpointing", False)
    brain, half = [reading.take("bf16"), reading.take("pure_bf16")], reading.take("fp16")
    reading.put("train.precision", "bfloat16" if any(brain) else "float16" if half else "float32")
    reading.take("do_train")


def _source(reading: ConfigReader, name: str, key: str) -> Source:
    folder = str(reading.take("dataset_dir", "data"))
    if folder == "ONLINE":
        return {"source": "hf", "hf_id": name}
    if (catalog := reading.existing(f"{folder}/{CATALOG}")) is None:
        raise reading.refuse(
            key,
            f"{folder}/{CATALOG} was not found. Set dataset_dir to its folder",
        )
    try:
        entry: dict[str, Any] = dict(json.loads(decode(catalog.read_bytes()))[name])
        theirs = dict(entry.get("columns") or {})
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = (
            f"does not describe {name}"
            if isinstance(error, KeyError)
            else f"cannot be read: {error}"
        )
        raise reading.refuse(key, f"{catalog} {cause}") from None
    if entry.get("hf_hub_url"):
        hub = {"hf_id": "hf_hub_url", "hf_config": "subset", "split": "split"}
        source = {"source": "hf"} | {ours: entry[it] for ours, it in hub.items() if entry.get(it)}
    elif entry.get("file_name"):
        source = shared.source_at(reading, str(catalog.parent / str(entry["file_name"])), key)
    else:
        raise reading.refuse(key, f"{name} is neither a file nor on the Hugging Face Hub")
    if entry.get("num_samples"):
        source["max_samples"] = entry["num_samples"]
    names = COLUMNS | ({"prompt": "text"} if reading.take("stage") == "pt" else {})
    if columns := {names[it]: column for it, column in theirs.items() if it in names and column}:
        source["columns"] = columns
    # `history` and `tools` are read under those very names.
    lost = [
        f"columns.{it}"
        for it in theirs.keys() - names
        if theirs[it] != it or it not in ("history", "tools")
    ]
    for each in (*sorted(lost), *(it for it in ("folder", "tags") if entry.get(it))):
        reading.leave(f"{key} {name}, {each}", "a recipe's sources have no such setting")
    return source


def _validation(reading: ConfigReader) -> None:
    names = shared.as_list(reading.take("eval_dataset"))
    source = _source(reading, str(names[0]), "eval_dataset") if len(names) == 1 else {}
    if "path" in source:
        reading.put("data.eval_path", source["path"], "eval_dataset")
    elif names:
        reading.leave("eval_dataset", "data.eval_path takes one file, folder or glob")
    shared.put_validation_share(reading, "val_size")


def _method(reading: ConfigReader, kind: str | None) -> None:
    if (tuning := reading.take("finetuning_type", "lora")) not in ("lora", "full"):
        raise reading.refuse("finetuning_type", f"xtrain has no {tuning}. It has lora and full")
    loss = reading.take("pref_loss", "sigmoid") if kind == "dpo" else None
    if loss not in (None, "sigmoid", "hinge", "ipo", "orpo"):
        raise reading.refuse(
            "pref_loss", f"xtrain has no {loss}. It has sigmoid, hinge, ipo and orpo"
        )
    bits = reading.take("quantization_bit")
    kind = "orpo" if loss == "orpo" else kind
    kind = kind or shared.supervised_kind(reading, tuning == "lora", bits, "use_dora")
    reading.put("train.method.kind", kind)
    if kind == "qlora":
        reading.put("train.method.quant_bits", bits, "quantization_bit")
        if reading.config.get("quantization_method") in ("bnb", "bitsandbytes"):
            reading.take("quantization_method")
    elif bits:
        reading.leave(
            "quantization_bit", f"only qlora quantizes the base model, and this is {kind}"
        )
    if kind in ("dpo", "orpo", "kto"):
        reading.copy("train.method.beta", "pref_beta")
        reading.put("train.method.loss_type", loss if kind == "dpo" else None)
    if tuning == "lora":
        rank, targets = (
            reading.number("lora_rank", 8),
            shared.as_list(reading.take("lora_target", "all")),
        )
        fields: dict[str, tuple[object, str]] = {
            "r": (rank, "lora_rank"),
            "alpha": (reading.take("lora_alpha", 2 * rank), "lora_alpha"),
            "dropout": (reading.take("lora_dropout"), "lora_dropout"),
            "target_modules": (["all-linear"] if targets == ["all"] else targets, "lora_target"),
        }
        shared.put_adapter(reading, kind, fields)
