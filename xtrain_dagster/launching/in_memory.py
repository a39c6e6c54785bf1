"""LoRA on rows held in memory, through the same assets as any recipe."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.launching.run import run
from xtrain_dagster.recipe.evaluation import NO_GATE
from xtrain_dagster.stages.data.metrics import TokenMetrics
from xtrain_dagster.stages.data.stages import TOKEN_SHARDS
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.stages import CHECKPOINT

MIN_EXAMPLES = 10
FIELDS = ("system_prompt", "input_text", "output_text")

Example = Mapping[str, Any]


def run_lora_training(
    base_model_path: str | os.PathLike[str],
    train_examples: Sequence[Example],
    val_examples: Sequence[Example] | None,
    output_dir: str | os.PathLike[str],
    task_type: str | None = None,
    lora_r: int = 16,
    lora_alpha: int = 32,
    lora_dropout: float = 0.05,
    max_seq_length: int = 2048,
    num_epochs: int = 3,
    batch_size: int = 1,
    gradient_accumulation_steps: int = 8,
    learning_rate: float = 2e-4,
    warmup_ratio: float = 0.1,
) -> dict[str, Any]:
    """Train on `system_prompt`, `input_text`, `output_text` rows; save to `output_dir/adapter`.

    `task_type` is a label of the caller's, and is handed back. The sample counts are of the rows
    that were used, so without duplicates and empty rows. Bad rows or settings raise ValueError.
    """
    if len(train_examples) < MIN_EXAMPLES:
        raise ValueError(f"Training needs {MIN_EXAMPLES} examples, and got {len(train_examples)}.")
    model = Path(base_model_path).expanduser()
    method = {"kind": "lora", "r": lora_r, "alpha": lora_alpha, "dropout": lora_dropout}
    with tempfile.TemporaryDirectory(prefix="xtrain-") as scratch:
        folder = Path(scratch)
        data = {"source": "local", "seq_len": max_seq_length, "packing": False}
        data["path"] = _write_rows(folder / "train_examples.jsonl", train_examples)
        if val_examples:
            data["eval_path"] = _write_rows(folder / "val_examples.jsonl", val_examples)
        recipe = {
            "meta": {"project": "xtrain", "run_name": "run_lora_training"},
            "hardware": {"name": "local"},
            "autotune": {"enabled": False},
            "model": {"name": str(model.resolve() if model.is_dir() else base_model_path)},
            "data": data,
            "train": {
                "backend": "trl_local",
                "method": method,
                "optimizer": {"lr": learning_rate},
                "schedule": {"epochs": num_epochs, "warmup_ratio": warmup_ratio},
                "batch": {"per_device": batch_size, "grad_accum": gradient_accumulation_steps},
            },
            "eval": NO_GATE,
        }
        path = folder / "run_lora_training.yaml"
        path.write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
        try:
            outcome = run(path, to=CHECKPOINT.name, accept_data=True)
        except UsageError as error:
            raise ValueError(str(error)) from None
    if outcome.exit_code == UsageError.exit_code:
        raise ValueError(outcome.error)
    if not outcome.ok:
        raise StageError(outcome.error)

    checkpoint = outcome.stages[CHECKPOINT.name]
    tokens = TokenMetrics.of(outcome.stages[TOKEN_SHARDS.name])
    assert checkpoint.path is not None
    adapter = Path(output_dir) / "adapter"
    shutil.copytree(checkpoint.path / "adapter", adapter, dirs_exist_ok=True)
    trained = CheckpointMetrics.of(checkpoint)
    return {
        "train_loss": trained.train_loss,
        "eval_loss": -1.0 if trained.eval_loss is None else trained.eval_loss,
        "train_runtime": trained.train_runtime,
        "train_samples": tokens.train_rows,
        "val_samples": tokens.eval_rows,
        "adapter_path": str(adapter),
        "device": trained.device,
        "task_type": task_type,
        "epochs": num_epochs,
    }


def _write_rows(path: Path, examples: Sequence[Example]) -> str:
    rows = ({name: example.get(name, "") for name in FIELDS} for example in examples)
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows), encoding="utf-8")
    return path.name
