"""Reading a LLaMA-Factory configuration, and the `dataset_info.json` that it relies on."""

import json
from typing import Any

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.stages.train.backends.importing import shared
from xtrain_dagster.stages.train.backends.importing.reading import ConfigReader
from xtrain_dagster.stages.train.backends.importing.shared import Source

CATALOG = "dataset_info.json"
STAGES = {"sft": None, "pt": "cpt", "dpo": "dpo", "kto": "kto"}
PAIR_LOSSES = ("sigmoid", "hinge", "ipo", "orpo")
COLUMNS = {
    **{name: name for name in ("prompt", "messages", "system", "chosen", "rejected")},
    "query": "input",
    "response": "output",
    "kto_tag": "label",
}
ATTENTION = {"auto": None, "fa2": "flash_attention_2", "sdpa": "sdpa", "disabled": "eager"}


def read_llama_factory(reader: ConfigReader) -> None:
    shared.put_model(reader, "model_name_or_path", "model_revision")
    reader.choose("model.attn_implementation", "flash_attn", ATTENTION, "auto")
    if (thinking := reader.take("enable_thinking")) is not None:
        reader.put("model.chat_template_kwargs", {"enable_thinking": thinking}, "enable_thinking")
    stage = reader.one_of("stage", STAGES, "sft")
    if not (names := shared.as_list(reader.take("dataset"))):
        raise reader.refuse("dataset", "a run needs one")
    shared.put_sources(reader, [_source(reader, str(name), "dataset") for name in names], "dataset")
    _validation(reader)
    reader.copy("data.max_samples", "max_samples")
    reader.copy("data.system_prompt", "default_system")
    reader.copy("data.seq_len", "cutoff_len", 2048)
    packs = reader.take("packing", stage == "pt"), reader.take("neat_packing")
    reader.put("data.packing", any(packs))
    reader.put("train.backend", "trl_local")
    _method(reader, STAGES[stage])
    reader.choose("train.optimizer.name", "optim", shared.OPTIMIZERS, "adamw_torch_fused")
    reader.copy("train.optimizer.lr", "learning_rate", 5e-5)
    reader.choose("train.schedule.type", "lr_scheduler_type", shared.SCHEDULES, "linear")
    shared.put_warmup(reader, "lr_scheduler_type", 0.0)
    reader.copy("train.batch.per_device", "per_device_train_batch_size", 8)
    shared.put_optimization(reader, "num_train_epochs", 3)
    reader.put("train.train_on_input", reader.take("train_on_prompt") or None, "train_on_prompt")
    if reader.take("disable_gradient_checkpointing"):
        reader.put("train.gradient_checkpointing", False)
    bf16, fp16 = [reader.take("bf16"), reader.take("pure_bf16")], reader.take("fp16")
    reader.put("train.precision", "bfloat16" if any(bf16) else "float16" if fp16 else "float32")
    reader.take("do_train")


def _source(reader: ConfigReader, name: str, key: str) -> Source:
    folder = str(reader.take("dataset_dir", "data"))
    if folder == "ONLINE":
        return {"source": "hf", "hf_id": name}
    if (catalog := reader.existing(f"{folder}/{CATALOG}")) is None:
        raise reader.refuse(key, f"{folder}/{CATALOG} was not found. Set dataset_dir to its folder")
    try:
        entry: dict[str, Any] = dict(json.loads(decode(catalog.read_bytes()))[name])
        theirs = dict(entry.get("columns") or {})
    except KeyError:
        raise reader.refuse(key, f"{catalog} does not describe {name}") from None
    except (OSError, ValueError, TypeError) as error:
        raise reader.refuse(key, f"{catalog} cannot be read: {error}") from None
    if entry.get("hf_hub_url"):
        hub = {"hf_id": "hf_hub_url", "hf_config": "subset", "split": "split"}
        source = {"source": "hf"} | {ours: entry[it] for ours, it in hub.items() if entry.get(it)}
    elif entry.get("file_name"):
        source = shared.source_at(reader, str(catalog.parent / str(entry["file_name"])), key)
    else:
        raise reader.refuse(key, f"{name} is neither a file nor on the Hugging Face Hub")
    if entry.get("num_samples"):
        source["max_samples"] = entry["num_samples"]
    names = COLUMNS | ({"prompt": "text"} if reader.take("stage") == "pt" else {})
    if columns := {names[it]: column for it, column in theirs.items() if it in names and column}:
        source["columns"] = columns
    # `history` and `tools` are read under those very names.
    lost = [
        f"columns.{it}"
        for it in theirs.keys() - names
        if theirs[it] != it or it not in ("history", "tools")
    ]
    for each in (*sorted(lost), *(it for it in ("folder", "tags") if entry.get(it))):
        reader.leave(f"{key} {name}, {each}", "a recipe's sources have no such setting")
    return source


def _validation(reader: ConfigReader) -> None:
    names = shared.as_list(reader.take("eval_dataset"))
    source = _source(reader, str(names[0]), "eval_dataset") if len(names) == 1 else {}
    if "path" in source:
        reader.put("data.eval_path", source["path"], "eval_dataset")
    elif names:
        reader.leave("eval_dataset", "data.eval_path takes one file, folder or glob")
    shared.put_validation_share(reader, "val_size")


def _method(reader: ConfigReader, kind: str | None) -> None:
    adapter = reader.one_of("finetuning_type", ("lora", "full"), "lora") == "lora"
    loss = reader.one_of("pref_loss", PAIR_LOSSES, "sigmoid") if kind == "dpo" else None
    bits = reader.take("quantization_bit")
    kind = "orpo" if loss == "orpo" else kind
    kind = kind or shared.supervised_kind(reader, adapter, bits, "use_dora")
    shared.put_kind(reader, kind, bits, "quantization_bit")
    if kind == "qlora" and reader.config.get("quantization_method") in ("bnb", "bitsandbytes"):
        reader.take("quantization_method")
    if kind in ("dpo", "orpo", "kto"):
        reader.copy("train.method.beta", "pref_beta")
        reader.put("train.method.loss_type", loss if kind == "dpo" else None)
    if adapter:
        prefix, rank = shared.adapter_section(kind), reader.number("lora_rank", 8)
        reader.put(f"{prefix}.r", rank, "lora_rank")
        reader.copy(f"{prefix}.alpha", "lora_alpha", 2 * rank)
        reader.copy(f"{prefix}.dropout", "lora_dropout")
        targets = shared.as_list(reader.take("lora_target", "all"))
        targets = ["all-linear"] if targets == ["all"] else targets
        reader.put(f"{prefix}.target_modules", targets, "lora_target")
