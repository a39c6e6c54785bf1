"""Builds `serving_bundle`."""

import shlex
from pathlib import Path
from typing import NamedTuple

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.markdown import code_block
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.command import BUNDLE, Bundle, server_command
from xtrain_dagster.inference.llama_command import serving_command
from xtrain_dagster.inference.programs import NO_USAGE_REPORTS
from xtrain_dagster.models.config import MULTIMODAL, auto_class_name, is_float32, saved_config
from xtrain_dagster.models.processor import lacks_processor
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.releases.manner import CALIBRATED_ON, calibrated_on
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.stages.bundle.kubernetes import llama_manifest, manifest
from xtrain_dagster.stages.bundle.parsers import with_parsers
from xtrain_dagster.stages.bundle.stages import BundleInputs, BundleMetrics, ServePins
from xtrain_dagster.stages.evaluate.stages import read_answering
from xtrain_dagster.stages.quantize.stages import QuantizedMetrics
from xtrain_dagster.store.entry import PAGE, Output

BundleJob = Job[ServePins, BundleInputs]
UNREDACTED = (
    "Only xtrain serve, chat and predict redact this release's prompts. The bundle's serve.sh, "
    "its kubernetes.yaml and Ollama pass them on as they come, unlike those it was scored on."
)


class Start(NamedTuple):
    """How one backend is started on the release."""

    command: list[str]
    variables: str
    """As the shell's `export` takes them."""
    kubernetes: str
    notices: list[str]


def build(job: BundleJob, reporter: Reporter) -> Output:
    recipe, notices = job.recipe, []
    serve: Serve = recipe.serve.model_copy(update={"max_model_len": job.pins.max_model_len})
    if serve != recipe.serve:
        notices.append(f"serve.max_model_len is {serve.max_model_len}, the most the model reads.")
    folder = job.inputs.served.path / "model"
    serve, about_parsers = with_parsers(serve, folder)
    notices += about_parsers
    exported = job.inputs.quantized_weights
    # llama-server would give some of a template's variables values of its own, such as the date.
    defaults = QuantizedMetrics.of(exported).template_defaults if exported else {}
    bundle = Bundle(
        serve=serve,
        served_name=recipe.meta.run_name,
        quantized=exported is not None,
        trust_remote_code=recipe.model.trust_remote_code,
        chat_template_kwargs=defaults | recipe.model.chat_template_kwargs,
        answering=read_answering(job.inputs.answering),
    )
    bundle.write(job.out / BUNDLE)
    start = _llama_start if serve.backend == LLAMA_CPP else _card_start
    words, variables, kubernetes, about_server = start(job, bundle, folder)
    command, script = shlex.join(words), job.out / "serve.sh"
    lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")/.."', f"export {variables}"]
    script.write_text("\n".join([*lines, f'exec {command} "$@"\n']), encoding="utf-8")
    script.chmod(0o755)
    notices += about_server
    page = f"In the release's folder:\n\n{code_block(command)}\n"
    if recipe.data.redact:
        notices.append(UNREDACTED)
        page += f"\n{UNREDACTED}\n"
    (job.out / "kubernetes.yaml").write_text(kubernetes, encoding="utf-8")
    (job.out / PAGE).write_text(page, "utf-8")
    # A release's card never changes, so another licence makes another release. So does another
    # format of receipt, or what an earlier one let through would still be sent.
    terms = recipe.meta.model_dump(include={"project", "license", "description"})
    if job.pins.merged_type:
        terms["merged as"] = job.pins.merged_type
    if bundle.answering != Answering():  # The same weights, asked otherwise, are another release.
        terms["answering"] = job.inputs.answering.identity
    if on := calibrated_on((exported or job.inputs.eval_report).path):
        on.write(job.out / CALIBRATED_ON)
        terms["calibrated on"] = on.items
    if recipe.quantize.is_gguf:
        from xtrain_dagster.stages.bundle.ollama.build import add_modelfile  # It loads torch.

        terms["for Ollama"], about_ollama = add_modelfile(bundle, folder, job.out)
        notices += about_ollama
    metrics = BundleMetrics(backend=serve.backend, command=command)
    if auto_class_name(saved_config(folder)) == MULTIMODAL and serve.backend != LLAMA_CPP:
        metrics = metrics.model_copy(update={"multimodal": True})
    return Output(
        metrics=metrics.as_json(),
        identity=hash_value([command, kubernetes, terms, Receipt.FORMAT]),
        notices=tuple(notices),
    )


def _card_start(job: BundleJob, bundle: Bundle, folder: Path) -> Start:
    recipe, serve, notices = job.recipe, bundle.serve, []
    traits = {"float32": is_float32(folder), "text_only": lacks_processor(folder)}
    if traits["text_only"]:
        notices.append(
            f"{recipe.model.name} has no processor files, so the release reads only text, and "
            "SGLang does not start on it. Copy its makers' preprocessor_config.json beside it."
        )
    if traits["float32"] and not bundle.quantized and serve.backend == "sglang":
        notices.append(
            "These weights were scored in float32, and SGLang rounds them to float16, which can "
            "undo a small update. Serve them with vllm-rocm, or run the recipe on a GPU."
        )
    command = server_command(bundle, "model", "127.0.0.1", serve.port, **traits)
    quiet = " ".join(f"{name}={value}" for name, value in NO_USAGE_REPORTS.items())
    kubernetes = manifest(bundle, job.pins.recipe_name, recipe.hardware.gfx_arch, **traits)
    return Start(command, quiet, kubernetes, notices)


def _llama_start(job: BundleJob, bundle: Bundle, folder: Path) -> Start:
    assert job.pins.llama_device is not None, "it is pinned for this backend"
    command = serving_command(bundle, folder, f"model/{GGUF}", "127.0.0.1", bundle.serve.port)
    # Where `xtrain backend install` puts it, seen from the release's folder.
    own = f"${{XTRAIN_BACKENDS:-$PWD/../../../backends}}/{LLAMA_CPP}/bin"
    kubernetes = llama_manifest(bundle, folder, job.pins.recipe_name, job.pins.llama_device)
    return Start(command, f'PATH="{own}:$PATH"', kubernetes, [])
