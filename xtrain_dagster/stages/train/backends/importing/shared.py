"""What the two programs set alike, as both are built on transformers' Trainer."""

import math
from pathlib import Path
from typing import Any

from xtrain_dagster.stages.data.readers.suffixes import READERS, type_suffix
from xtrain_dagster.stages.train.backends.importing.reading import ConfigReader

OPTIMIZERS = {
    **{name: name for name in ("adamw_torch_fused", "adamw_torch", "adafactor", "sgd")},
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
    **dict.fromkeys(("paged_adamw_32bit", "adamw_hf"), "adamw_torch"),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), "lion"),
}
SCHEDULES = {
    **{name: name for name in ("cosine", "linear", "constant")},
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
VALIDATION_SHARE = (0.05, 0.5)

Source = dict[str, Any]


def put_model(reading: ConfigReader, key: str, revision: str) -> None:
    name = reading.take(key)
    folder = reading.existing(name) if isinstance(name, str) else None
    reading.put("model.name", str(folder) if folder and folder.is_dir() else name, key)
    reading.copy("model.revision", revision)
    reading.copy("model.trust_remote_code", "trust_remote_code")


def put_optimization(reading: ConfigReader, epochs: str, default_epochs: int) -> None:
    reading.copy("meta.seed", "seed", 42)
    betas = [reading.number("adam_beta1", 0.9), reading.number("adam_beta2", 0.999)]
    reading.put("train.optimizer.betas", betas, "adam_beta1")
    reading.copy("train.optimizer.weight_decay", "weight_decay", 0.0)
    reading.copy("train.optimizer.grad_clip", "max_grad_norm")
    reading.copy("train.batch.grad_accum", "gradient_accumulation_steps", 1)
    reading.copy("train.logging_steps", "logging_steps")
    reading.copy("train.save_steps", "save_steps")
    count = reading.number(epochs, default_epochs)
    if math.isfinite(count) and count != int(count):
        reading.leave(epochs, f"{count} was rounded up, as epochs are whole")
        count = math.ceil(count)
    reading.put("train.schedule.epochs", int(count) if math.isfinite(count) else count, epochs)
    if (steps := reading.number("max_steps", 0)) > 0:
        # There it overrides the epochs. Here it is a limit, so the epochs must not end first.
        reading.put("train.schedule.epochs", 100, epochs)
        reading.put("train.schedule.max_steps", steps, "max_steps")


def put_warmup(reading: ConfigReader, schedule: str, default_ratio: float) -> None:
    ratio, steps = reading.number("warmup_ratio", default_ratio), reading.number("warmup_steps", 0)
    if reading.take(schedule) == "constant" or reading.config.get("warmup_steps") == 0 == ratio:
        reading.put("train.schedule.warmup_steps", 0)
    elif steps >= 1:
        reading.put("train.schedule.warmup_steps", steps, "warmup_steps")
    else:
        reading.put("train.schedule.warmup_ratio", steps or ratio, "warmup_ratio")


def put_validation_share(reading: ConfigReader, key: str) -> None:
    if not (share := reading.number(key, 0)):
        return
    low, high = VALIDATION_SHARE
    nearest = low if share >= 1 else min(max(share, low), high)
    if nearest != share:
        reading.leave(
            key, f"{share} became {nearest}, as data.eval_split is a share of {low} to {high}"
        )
    reading.put("data.eval_split", nearest, key)


def put_adapter(reading: ConfigReader, kind: str, fields: dict[str, tuple[object, str]]) -> None:
    """`fields` has each value with the key that it came from."""
    prefix = "train.method" if kind in ("lora", "qlora", "dora") else "train.method.adapter"
    for name, (value, key) in fields.items():
        reading.put(f"{prefix}.{name}", value, key)


def put_sources(reading: ConfigReader, sources: list[Source], key: str) -> None:
    first, *others = sources
    for name, value in first.items():
        reading.put(f"data.{name}", value, key)
    if others:
        reading.put("data.mix", [other | {"weight": 1.0} for other in others], key)
        reading.leave(
            key,
            "the sets after the first are under data.mix, where a weight of 1 takes as many rows "
            "as the first has, and not all",
        )


def source_at(reading: ConfigReader, given: str, key: str) -> Source:
    """Files, or else a set on the Hub."""
    if "://" in given:
        return {"source": "local", "path": given}
    if found := reading.existing(given):
        return {"source": "local", "path": str(found)}
    is_file = type_suffix(given) in READERS
    if not is_file and given.count("/") < 2 and not given.startswith(("/", ".", "~")):
        return {"source": "hf", "hf_id": given}
    reading.leave(key, f"nothing is at {given}, so check data.path")
    return {"source": "local", "path": str(Path(given).absolute())}


def as_list(value: object) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]


def supervised_kind(reading: ConfigReader, adapter: object, bits: object, dora: str) -> str:
    """`dora` is the key of that switch."""
    if not adapter:
        return "full"
    return "qlora" if bits else "dora" if reading.take(dora) else "lora"
