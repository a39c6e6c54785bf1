"""The GGUF export of a checkpoint, as an entry of the store."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.config import MULTIMODAL, auto_class_name, read_config
from xtrain_dagster.models.standalone import save_standalone
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import GGUF, entry_weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.shards import read_groups, rows_in
from xtrain_dagster.stages.evaluate.pins import float_dtype
from xtrain_dagster.stages.quantize.exported import export_output
from xtrain_dagster.stages.quantize.gguf.convert import convert
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.metadata import template_defaults, wanted_metadata
from xtrain_dagster.stages.quantize.gguf.proof import prove_export
from xtrain_dagster.stages.quantize.gguf.schemes import SCHEMES, fallback_notice
from xtrain_dagster.stages.quantize.stages import EXPORT, ExportMetrics, QuantizeJob
from xtrain_dagster.store.entry import Entry, Ingredients, Output

EXPORT_VERSION = 1
ROWS_TRIED = 200


def exported(job: QuantizeJob, reporter: Reporter) -> tuple[Entry, list[str]]:
    name, other_dtype = job.recipe.quantize.scheme, float_dtype(job.recipe)
    llama = require_llama_cpp(f"quantize.scheme {name}", converts=True)
    weights = entry_weights(job.inputs.checkpoint, job.pins.base)
    tokenizer = load_tokenizer(weights, job.recipe.model)
    metadata = wanted_metadata(tokenizer, stop_tokens(weights, tokenizer), chat=job.pins.chat)
    ingredients = Ingredients(
        version=EXPORT_VERSION,
        settings={"scheme": name, "dtypes": [job.pins.dtype, other_dtype]},
        pinned={"metadata": {**metadata}},
        inputs={"checkpoint": weights.identity},
    ).also_pinning(job.pins.export)

    def quantize(out: Path) -> Output:
        reporter.log(f"Converting to {name} with llama.cpp {llama.version}")
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            source, dtype = Path(scratch) / "merged", getattr(torch, job.pins.dtype)
            save_standalone(weights, dtype, tokenizer, source, job.pins.base)
            convert(llama, SCHEMES[name], source, tokenizer, metadata, out / "model")
        types = GgufFile(out / "model" / GGUF).weights_by_type()
        sizes = ExportMetrics(
            scheme=name,
            bytes=(out / "model" / GGUF).stat().st_size,
            unquantized_bytes=sum(types.values()) * getattr(torch, other_dtype).itemsize,
            unquantized_dtype=other_dtype,
            calibration_rows=0,
            weights_by_type=types,
            template_defaults=template_defaults(tokenizer),
        )
        return export_output(out, sizes)

    entry = job.invocation.store.obtain(EXPORT, ingredients, quantize)
    reporter.log("Comparing the file with its source, through llama-server")
    rows = _sample(job.inputs.dataset_shards.path)
    export, device = entry_weights(entry, job.pins.base), job.invocation.device
    notices = prove_export(export, job.recipe.model, rows, device, chat=job.pins.chat)
    if fallback := fallback_notice(name, ExportMetrics.of(entry).weights_by_type):
        notices.append(fallback)
    return entry, [*notices, *_unused(job)]


def _sample(shards: Path) -> list[Row]:
    """Some from each part of the training set, which may be a sorted file."""
    sample: list[Row] = []
    for group in read_groups(shards, "train"):
        sample += rows_in(group.take([*range(0, len(group), math.ceil(len(group) / ROWS_TRIED))]))
        sample = sorted(sample, key=lambda row: row.id)[:ROWS_TRIED]
    return sample


def _unused(job: QuantizeJob) -> Iterator[str]:
    settings = job.recipe.quantize
    for field in sorted(settings.model_fields_set & {"ptpc", "calibration_rows"}):
        yield f"quantize.{field} did not apply, because it is for Quark and not {settings.scheme}."
    if auto_class_name(read_config(job.pins.base)) == MULTIMODAL:
        yield "The GGUF file holds the language model alone, so the release reads only text."
