"""The memory that `xtrain plan` expects, beside the peak of a short run."""

from dataclasses import replace

from benchmarks.training.race import plain_table
from benchmarks.training.results import Results
from benchmarks.training.workload import Workload
from xtrain_dagster.stages.train.memory import GIB, estimate_on
from xtrain_dagster.stages.train.precision import compute_dtype

# The second step is the first that holds the optimizer's state beside its activations.
SHORT = {"autotune.enabled": False, "train.schedule.max_steps": 2, "train.batch.per_device": 4}
CASES: dict[str, dict[str, object]] = {
    "lora": {},
    "lora, recomputed": {"train.gradient_checkpointing": True},
    "qlora": {"train.method.kind": "qlora"},
    "dora": {"train.method.kind": "dora"},
    "full": {"train.method": "{kind: full}"},
}


def compare_memory(work: Workload, results: Results) -> str:
    rows = []
    for name, changes in CASES.items():
        case = replace(work, changes={**SHORT, **changes})
        sizes = estimate_on(
            case.invocation, compute_dtype(case.invocation.recipe, case.invocation.device)
        )
        if sizes is None:
            return "This model's memory cannot be estimated."
        peak = results.obtain(f"memory: {name}", case.peak_bytes)
        expected = (sizes.peak_bytes, case.forecast().memory[0].peak_bytes)
        cells = [f"{each / GIB:.2f} ({each / peak - 1:+.0%})" for each in expected]
        rows.append((name, f"{peak / GIB:.2f}", *cells))
    return plain_table(("", "GiB measured", "from the config alone", "knowing the rows"), rows)
