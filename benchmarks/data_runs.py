"""The real command, from files to `token_shards`, timed and with its memory watched."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Measured:
    seconds: float
    """From starting the command to its end, imports included."""
    peak_bytes: int
    """The proportional set size of all its processes together, mapped files included."""
    stages: dict[str, Any]

    def __str__(self) -> str:
        each = ", ".join(f"{name} {s['seconds'] or 0:.1f} s" for name, s in self.stages.items())
        counts = self.stages["dataset_shards"]["metrics"]
        return (
            f"{self.seconds:.1f} s, {self.peak_bytes / 2**30:.2f} GiB ({each}); "
            f"read {counts['rows_read']:,}, dropped {counts['dropped']}"
        )


def write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def run_to_tokens(rows: Path, home: Path, dedupe: dict[str, bool]) -> Measured:
    recipe = home / "recipes" / "benchmark.yaml"
    content = {
        "meta": {"project": "benchmarks", "run_name": "data"},
        "hardware": {"name": "local"},
        "model": {"name": MODEL},
        "data": {"source": "local", "path": str(rows), "dedupe": dedupe, "eval_split": 0.05},
        "eval": {"harness": {"tasks": []}},
    }
    recipe.parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text(yaml.safe_dump(content), encoding="utf-8")
    command = [sys.executable, "-m", "xtrain_dagster.cli", "run", str(recipe)]
    environment = os.environ | {"XTRAIN_HOME": str(home), "XTRAIN_RECIPES": str(recipe.parent)}
    with tempfile.TemporaryFile() as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [*command, "--to", "token_shards", "--json"],
            env=environment,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            peak = max(peak, _memory(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - start
        output.seek(0)
        result = json.load(output)
    if not result["ok"]:
        sys.exit(result["error"])
    return Measured(seconds, peak, result["stages"])


def _memory(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total
