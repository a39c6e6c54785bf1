"""Making a GGUF model's folder from a standalone model's."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from xtrain_dagster.base.device import usable_cores
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.processes import WatchedProcess, python_module
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.programs.llama_cpp import QUANTIZER, LlamaCpp
from xtrain_dagster.stages.quantize.gguf.metadata import Metadata, definition_of
from xtrain_dagster.stages.quantize.gguf.schemes import GgufScheme
from xtrain_dagster.stages.quantize.gguf.source import prepare_source

CONVERTER_PROCESS = "xtrain_dagster.stages.quantize.gguf.converter_process"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
SOURCE = "model"
"""The converter takes a model's size, version and maker from its folder's name."""
LINES_QUOTED = 3


def convert(
    llama: LlamaCpp,
    scheme: GgufScheme,
    source: Path,
    tokenizer: Any,
    metadata: Metadata,
    folder: Path,
) -> None:
    """`source` is used up. `folder` gets the file, and all of `source` but its tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    with tempfile.TemporaryDirectory(dir=source.parent) as name:
        source, converted = source.rename(Path(name) / SOURCE), Path(name) / GGUF
        corrections = Path(name) / "corrections.json"
        needed = prepare_source(source, definition_of(tokenizer), metadata)
        corrections.write_text(json.dumps(needed), encoding="utf-8")
        command = python_module(
            CONVERTER_PROCESS, str(corrections), str(llama.converter), str(source)
        )
        _run([*command, "--outtype", scheme.converted, "--outfile", str(converted)], "converter")
        shutil.rmtree(source)
        if scheme.quantized is None:
            shutil.move(converted, folder / GGUF)
            return
        arguments = [converted, folder / GGUF, scheme.quantized, usable_cores()]
        _run([str(llama.quantizer), *map(str, arguments)], QUANTIZER)


def _run(command: list[str], name: str) -> None:
    with tempfile.TemporaryFile() as log:
        options: dict[str, Any] = {"stdout": log, "stderr": subprocess.STDOUT}
        with WatchedProcess(command, os.environ | OFFLINE, **options) as process:
            code = process.wait()
        if code == 0:
            return
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    said = [line for line in lines if line.strip() and not line.startswith((" ", "INFO:"))]
    raise StageError(
        f"quantize: llama.cpp's {name} ended with code {code}: {' '.join(said[-LINES_QUOTED:])}"
    )
