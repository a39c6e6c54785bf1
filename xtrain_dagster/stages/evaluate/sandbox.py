"""Running generated code in a process of its own, with limits and without secrets."""

import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from xtrain_dagster.base.processes import signal_group

CPU_SECONDS = 3
# Well above the CPU limit, so that a busy machine does not fail a right answer.
WALL_SECONDS = 30
MEMORY_BYTES = 2 << 30
FILE_BYTES = 16 << 20

Outcome = Literal["passed", "failed", "timed out"]

# The exit status would not do as proof, for the code may exit with 0 before its tests.
_RUNNER = f"""
import resource, sys
def run(seconds):
    proof, source = sys.stdin.buffer.read().decode().split("\\n", 1)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_FSIZE, ({FILE_BYTES}, {FILE_BYTES}))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform != "darwin":
        resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_BYTES}, {MEMORY_BYTES}))
    with open("proof", "w") as file:
        exec(compile(source, "<answer>", "exec"), {{"__name__": "answer"}})
        file.write(proof)
run(int(sys.argv[1]))
"""


def run_program(
    source: str, cpu_seconds: int = CPU_SECONDS, wall_seconds: float = WALL_SECONDS
) -> Outcome:
    proof = secrets.token_hex()
    with tempfile.TemporaryDirectory(prefix="xtrain-code-", ignore_cleanup_errors=True) as folder:
        process = subprocess.Popen(
            [sys.executable, "-I", "-c", _RUNNER, str(cpu_seconds)],
            cwd=folder,
            env={"HOME": folder, "TMPDIR": folder, "PATH": os.defpath, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            process.communicate(f"{proof}\n{source}".encode(errors="replace"), wall_seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            signal_group(process.pid, signal.SIGKILL)  # and whatever it started
            process.wait()
        if process.returncode == -signal.SIGXCPU:
            return "timed out"
        written = Path(folder, "proof")
        has_passed = written.is_file() and written.read_bytes() == proof.encode()
        return "passed" if has_passed else "failed"


class CodeEval:
    """Has the interface of the Hub's `code_eval` metric, which HumanEval and MBPP call."""

    def compute(
        self,
        references: Sequence[str],
        predictions: Sequence[Sequence[str]],
        k: Sequence[int] = (1,),
        **_: object,
    ) -> tuple[dict[str, float], list[list[Outcome]]]:
        outcomes = [
            [run_program(f"{answer}\n{tests}") for answer in answers]
            for tests, answers in zip(references, predictions, strict=True)
        ]
        fewest = min(map(len, outcomes))
        scores = {
            f"pass@{tries}": fmean(_pass_at(tries, each) for each in outcomes)
            for tries in k
            if tries <= fewest
        }
        return scores, outcomes


def _pass_at(tries: int, outcomes: list[Outcome]) -> float:
    failures = len(outcomes) - outcomes.count("passed")
    return 1 - math.comb(failures, tries) / math.comb(len(outcomes), tries)


@contextmanager
def code_eval_in_sandbox(needed: bool) -> Iterator[None]:
    """While task files are imported. The Hub's metric would run code among the worker's secrets."""
    if not needed:
        yield
        return
    import evaluate

    download = evaluate.load

    def load(name: str, *arguments: Any, **options: Any) -> Any:
        return CodeEval() if name == "code_eval" else download(name, *arguments, **options)

    evaluate.load = load
    try:
        yield
    finally:
        evaluate.load = download
