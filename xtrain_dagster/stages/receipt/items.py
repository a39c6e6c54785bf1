"""The items of `receipt.include`: each as measured, or the reason why it could not be."""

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


def measure(item: ReceiptItem, job: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    """`trained` is the checkpoint's origin: an earlier run may have built it on other hardware."""
    device = trained.device
    match item:
        case "rocm_version":
            return device.rocm_version or Unmeasured(f"trained on {device.name}, not ROCm")
        case "gfx_arch":
            arch = device.arch if device.kind == "rocm" else None
            return arch or Unmeasured(f"trained on {device.name}, not an AMD GPU")
        case "container_digest":
            return trained.container_digest or Unmeasured("XTRAIN_CONTAINER_DIGEST was not set")
        case "all_git_shas":
            return _git_shas(job, trained)
        case "yaml_hash":
            return job.invocation.file.sha256
        case "dataset_cids":
            shards = job.inputs.dataset_shards
            names = [name for name in shards.manifest.files if fnmatch(name, "*-*.parquet")]
            return {name: file_cid(shards.path / name) for name in names}
        case "eval_report":
            gates = job.inputs.gates.items()
            return {name: declared(job.input_metrics[name])(gate.metrics) for name, gate in gates}
        case "energy_kwh":
            return _energy(job)


def _git_shas(job: ReceiptJob, trained: Origin) -> JsonValue | Unmeasured:
    commits = {**trained.commits, "recipe": commit_of(job.invocation.file.path)}
    shas: dict[str, JsonValue] = {name: each.model_dump() for name, each in commits.items() if each}
    if commit := job.invocation.base_model().commit:
        shas["base_model"] = {"sha": commit, "dirty": False}
    for data in data_origins(job.recipe, job.inputs.source_rows.manifest.ingredients):
        if data.commit:
            shas[data.field] = {"sha": data.commit, "dirty": False}
    return shas or Unmeasured("none of xtrain, recipe, model and data came from a repository")


def _energy(job: ReceiptJob) -> JsonValue | Unmeasured:
    """Of all stages that were metered. Each one's record has its own share, and names the meter."""
    usages = [entry.manifest.output.usage for entry in job.inputs.entries.values()]
    if (training := job.inputs.checkpoint.manifest.output.usage) is None:
        return Unmeasured("nothing metered the training")
    if training.no_energy_because:
        return Unmeasured(training.no_energy_because)
    return sum(usage.energy_kwh or 0.0 for usage in usages if usage)
