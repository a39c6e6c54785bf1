"""The GGUF export of a checkpoint, as an entry of the store."""

import tempfile
from pathlib import Path

import torch

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.standalone import save_standalone
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import GGUF, entry_weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.stages.evaluate.pins import float_dtype
from xtrain_dagster.stages.quantize.exported import export_output
from xtrain_dagster.stages.quantize.gguf.convert import convert
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.schemes import SCHEMES, fallback_notice
from xtrain_dagster.stages.quantize.stages import EXPORT, ExportMetrics, QuantizeJob
from xtrain_dagster.store.entry import Entry, Ingredients, Output

EXPORT_VERSION = 1


def exported(job: QuantizeJob, reporter: Reporter) -> tuple[Entry, list[str]]:
    name, other_dtype = job.recipe.quantize.scheme, float_dtype(job.recipe)
    llama = require_llama_cpp(f"quantize.scheme {name}", converts=True)
    weights = entry_weights(job.inputs.checkpoint, job.pins.base)
    tokenizer = load_tokenizer(weights, job.recipe.model)
    stops = stop_tokens(weights, tokenizer)
    ingredients = Ingredients(
        version=EXPORT_VERSION,
        settings={"scheme": name, "dtypes": [job.pins.dtype, other_dtype]},
        inputs={"checkpoint": weights.identity},
    ).also_pinning(job.pins.export)

    def quantize(out: Path) -> Output:
        reporter.log(f"Converting to {name} with llama.cpp {llama.version}")
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            source, dtype = Path(scratch) / "merged", getattr(torch, job.pins.dtype)
            save_standalone(weights, dtype, tokenizer, source, job.pins.base)
            convert(llama, SCHEMES[name], source, tokenizer, stops, out / "model")
        types = GgufFile(out / "model" / GGUF).weights_by_type()
        sizes = ExportMetrics(
            scheme=name,
            bytes=(out / "model" / GGUF).stat().st_size,
            unquantized_bytes=sum(types.values()) * getattr(torch, other_dtype).itemsize,
            unquantized_dtype=other_dtype,
            calibration_rows=0,
            weights_by_type=types,
        )
        return export_output(out, sizes)

    entry = job.invocation.store.obtain(EXPORT, ingredients, quantize)
    notices = [fallback_notice(name, ExportMetrics.of(entry).weights_by_type)]
    return entry, [notice for notice in notices if notice]
