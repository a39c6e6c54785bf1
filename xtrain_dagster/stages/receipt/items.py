"""The items of `receipt.include`: each as measured, or the reason why it could not be."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch

from pydantic import JsonValue

from xtrain_dagster.base.cid import file_cid
from xtrain_dagster.base.origin import Origin, commit_of
from xtrain_dagster.recipe.release import ReceiptItem
from xtrain_dagster.stages.receipt.lineage import data_origins
from xtrain_dagster.stages.receipt.listed import declared
from xtrain_dagster.stages.receipt.stages import ReceiptJob


@dataclass(frozen=True)
class Unmeasured:
    reason: str


Measure = Callable[[ReceiptJob, Origin], JsonValue | Unmeasured]
"""The origin is that of the checkpoint, which an earlier run on other hardware may have built."""


def _rocm_version(_: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    return trained.device.rocm_version or Unmeasured(f"trained on {trained.device.name}, not ROCm")


def _gfx_arch(_: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    arch = trained.device.arch if trained.device.kind == "rocm" else None
    return arch or Unmeasured(f"trained on {trained.device.name}, not an AMD GPU")


def _container_digest(_: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    return trained.container_digest or Unmeasured("XTRAIN_CONTAINER_DIGEST was not set")


def _git_shas(job: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    commits = {**trained.commits, "recipe": commit_of(job.invocation.file.path)}
    shas: dict[str, JsonValue] = {name: each.model_dump() for name, each in commits.items() if each}
    if commit := job.invocation.base_model().commit:
        shas["base_model"] = {"sha": commit, "dirty": False}
    for data in data_origins(job.recipe, job.inputs.source_rows.manifest.ingredients):
        if data.commit:
            shas[data.field] = {"sha": data.commit, "dirty": False}
    return shas or Unmeasured("none of xtrain, recipe, model and data came from a repository")


def _dataset_cids(job: ReceiptJob, _: Origin) -> JsonValue:
    shards = job.inputs.dataset_shards
    names = [name for name in shards.manifest.files if fnmatch(name, "*-*.parquet")]
    return {name: file_cid(shards.path / name) for name in names}


def _eval_report(job: ReceiptJob, _: Origin) -> JsonValue:
    gates = job.inputs.gates.items()
    return {name: declared(job.input_metrics[name])(entry.metrics) for name, entry in gates}


def _energy(job: ReceiptJob, _: Origin) -> JsonValue | Unmeasured:
    """Of all stages that were metered. Each one's record has its own share, and names the meter."""
    usages = [entry.manifest.output.usage for entry in job.inputs.entries.values()]
    if (training := job.inputs.checkpoint.manifest.output.usage) is None:
        return Unmeasured("nothing metered the training")
    if training.no_energy_because:
        return Unmeasured(training.no_energy_because)
    return sum(usage.energy_kwh or 0.0 for usage in usages if usage)


ITEMS: dict[ReceiptItem, Measure] = {
    "rocm_version": _rocm_version,
    "gfx_arch": _gfx_arch,
    "container_digest": _container_digest,
    "all_git_shas": _git_shas,
    "yaml_hash": lambda job, _: job.invocation.file.sha256,
    "dataset_cids": _dataset_cids,
    "eval_report": _eval_report,
    "energy_kwh": _energy,
}
