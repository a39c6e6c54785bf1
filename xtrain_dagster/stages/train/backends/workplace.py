"""The folder that a program works in: the model, the rows, its configuration and xtrain's code."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from xtrain_dagster.base.files import link_file
from xtrain_dagster.core.stage import AnyJob
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.train.adapters import lora_config
from xtrain_dagster.stages.train.backends.feed import write_rows
from xtrain_dagster.stages.train.backends.inside.orders import ROWS, Orders
from xtrain_dagster.stages.train.backends.task import BASE, TOKENIZER, Backend, TrainingTask
from xtrain_dagster.stages.train.precision import Dtype

PARENT_ADAPTER = "parent_adapter.safetensors"


def skeleton_of(weights: Weights) -> torch.nn.Module:
    """The model's layers, with no memory behind them."""
    while weights.base:
        weights = weights.base
    trust = {"trust_remote_code": weights.trust_remote_code}
    config = AutoConfig.from_pretrained(local_folder(weights, with_tensors=False), **trust)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, **trust)


def adapt(task: TrainingTask, skeleton: torch.nn.Module) -> TrainingTask:
    """Give the skeleton its adapter, and the task the layers that the adapter found there."""
    present = {type(module).__name__ for module in skeleton.modules()}
    layers = sorted(present & set(getattr(skeleton, "_no_split_modules", None) or ()))
    task = replace(task, layer_classes=tuple(layers))
    if (adapter := task.recipe.train.adapter) is None:
        return task
    config, _ = lora_config(skeleton, adapter)
    modules, experts = sorted(config.target_modules), config.target_parameters or ()
    get_peft_model(skeleton, config, low_cpu_mem_usage=True)
    return replace(task, modules=tuple(modules), parameters=tuple(experts))


def place_model(weights: Weights, skeleton: torch.nn.Module, dtype: Dtype, work: Path) -> None:
    """A link where the files are just what xtrain itself would load, and otherwise a copy."""
    folder, copy = local_folder(weights), work / "merged"
    is_whole = type(skeleton).__name__ in (read_config(weights).get("architectures") or ())
    if weights.base or not is_whole or not any(folder.glob("model*.safetensors")):
        if not copy.exists():
            load_model(weights, getattr(torch, dtype)).save_pretrained(work / "merging")
            (work / "merging").rename(copy)
        folder = Path(copy.name)
    _link(work / BASE, folder)


def place_tokenizer(shards: Path, work: Path, *, trust_remote_code: bool) -> int:
    """With a pad token, lest the program add one and grow the embeddings. Gives its id."""
    tokenizer = AutoTokenizer.from_pretrained(
        shards / "tokenizer", trust_remote_code=trust_remote_code
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    shutil.rmtree(work / TOKENIZER, ignore_errors=True)
    tokenizer.save_pretrained(work / TOKENIZER)
    return tokenizer.pad_token_id


def write_config(task: TrainingTask, backend: Backend, folder: Path) -> str:
    name = f"{task.recipe.train.backend}.yaml"
    (folder / name).write_text(
        yaml.safe_dump(backend.translate(task), sort_keys=False), encoding="utf-8"
    )
    return name


def place_orders(task: TrainingTask, backend: Backend, job: AnyJob, seconds_used: float) -> None:
    if backend.prepare:
        backend.prepare(task)
        return
    train, work, adapter = task.recipe.train, task.work, None
    write_rows(task.feed.table, task.recipe, work / ROWS)
    _link(work / "xtrain_dagster", Path(__file__).parents[3])
    if job.parent and train.adapter:
        assert job.parent.weights.folder is not None, "a release's weights are on disk"
        (work / (adapter := PARENT_ADAPTER)).unlink(missing_ok=True)
        link_file(job.parent.weights.folder / "adapter_model.safetensors", work / adapter)
    limit = train.max_runtime_seconds
    Orders(
        method=train.method.kind,
        batches=task.feed.batches,
        start=task.start,
        snapshots=backend.snapshots(task),
        save_steps=train.save_steps,
        seconds_left=None if limit is None else limit - seconds_used,
        adapter=adapter,
    ).write(work)


def outside_folders(task: TrainingTask) -> set[Path]:
    """What a container has to see besides the work folder."""
    targets = {path.readlink() for path in task.work.iterdir() if path.is_symlink()}
    # The Hub's cache is itself made of links.
    blobs = {path.resolve().parent for path in (task.work / BASE).iterdir() if path.is_symlink()}
    return {*blobs, *filter(Path.is_absolute, targets)}


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)
