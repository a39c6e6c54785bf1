"""The Quark export of a checkpoint, as an entry of the store."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.load import load_for_export
from xtrain_dagster.models.processor import save_processor
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.towers import towers_as_stored
from xtrain_dagster.models.weights import entry_weights
from xtrain_dagster.recipe.evaluation import Quantize
from xtrain_dagster.stages.evaluate.pins import float_dtype
from xtrain_dagster.stages.quantize.calibration import calibration_rows
from xtrain_dagster.stages.quantize.export import export
from xtrain_dagster.stages.quantize.exported import export_output
from xtrain_dagster.stages.quantize.schemes import Scheme, choose_scheme
from xtrain_dagster.stages.quantize.stages import EXPORT, ExportMetrics, QuantizeJob
from xtrain_dagster.store.entry import Entry, Ingredients, Output

EXPORT_VERSION = 2


def exported(job: QuantizeJob, reporter: Reporter) -> tuple[Entry, list[str]]:
    scheme = choose_scheme(job.recipe.quantize, read_config(job.pins.base))
    return _entry(job, scheme, reporter), list(_unused(job.recipe.quantize, scheme))


def _entry(job: QuantizeJob, scheme: Scheme, reporter: Reporter) -> Entry:
    weights = entry_weights(job.inputs.checkpoint, job.pins.base)
    count = job.recipe.quantize.calibration_rows
    rows = calibration_rows(job.inputs.token_shards.path, count) if scheme.calibrated else []
    other_dtype = float_dtype(job.recipe)
    ingredients = Ingredients(
        version=EXPORT_VERSION,
        settings={"scheme": str(scheme), "dtypes": [job.pins.dtype, other_dtype]},
        pinned={"quark": version("amd-quark"), "rows": hash_value(rows), "on": job.pins.device},
        inputs={"checkpoint": weights.identity},
    ).also_pinning(job.pins.export)

    def quantize(out: Path) -> Output:
        reporter.log(f"Quantizing to {scheme}" + (f" on {len(rows)} training rows" if rows else ""))
        tokenizer = load_tokenizer(weights, job.recipe.model)
        model = load_for_export(weights, getattr(torch, job.pins.dtype), tokenizer)
        parameters, dtype = model.num_parameters(), getattr(torch, other_dtype)
        # Quark's kernels run on the CPU and on ROCm or CUDA cards, but not on MPS.
        place = "cuda" if job.invocation.device.torch_name == "cuda" else "cpu"
        folder = out / "model"
        towers = towers_as_stored(model, job.pins.base)
        export(model.to(place), scheme, rows, dtype, folder, towers)
        tokenizer.save_pretrained(folder)
        save_processor(job.pins.base, folder)
        sizes = ExportMetrics(
            scheme=str(scheme),
            bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
            unquantized_bytes=parameters * dtype.itemsize,
            unquantized_dtype=other_dtype,
            calibration_rows=len(rows),
        )
        return export_output(out, sizes)

    return job.invocation.store.obtain(EXPORT, ingredients, quantize)


def _unused(settings: Quantize, scheme: Scheme) -> Iterator[str]:
    written = settings.model_fields_set
    if "ptpc" in written and settings.scheme != "quark_fp8":
        yield f"quantize.ptpc did not apply, because it is for quark_fp8 and not {settings.scheme}."
    if "calibration_rows" in written and not scheme.calibrated:
        yield (
            f"quantize.calibration_rows did not apply, because {scheme} takes its scales from the "
            "weights and from each input as it comes."
        )
