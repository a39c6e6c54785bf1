"""The memory of `xtrain predict`: python -m benchmarks.predict_memory ROWS [SUFFIX]...

It trains the tests' tiny model, and answers a tenth of ROWS and then all of them. Each suffix, by
default every format, is that of both input and output. Every row has a text of its own of 1,000
characters, so that rows which stayed in memory would show.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.bench import Bench
from tests.product import XTRAIN, built, gated_recipe, run_here
from tests.tiny import FILLERS, build_model
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.pipeline.predict.output import write_output
from xtrain_dagster.pipeline.predict.writers.rows import OutputRow, Rows

SUFFIXES = (".csv", ".jsonl", ".json", ".parquet", ".xlsx")
MOST_GROWTH = 1.2
# A child's peak includes that of the process that forked it, so a small one stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def tickets(count: int) -> Iterator[OutputRow]:
    rng = random.Random(0)
    for number in range(count):
        prompt = " ".join([*rng.sample(FILLERS, 4), "plum"])
        yield OutputRow({"id": number, "prompt": prompt, "note": rng.randbytes(500).hex()})


def peak_bytes(folder: Path, suffix: str, count: int) -> int:
    source = folder / f"in{suffix}"
    write_output(source, Rows(["id", "prompt", "note"], lambda: tickets(count)))
    command = [*XTRAIN, "predict", "tiny", str(source), "--output", str(folder / f"out{suffix}")]
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *command]))
    return peak if sys.platform == "darwin" else 1024 * peak


def main(rows: int, suffixes: list[str]) -> int:
    growths = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update(XTRAIN_HOME=f"{folder}/home", XTRAIN_RECIPES=f"{folder}/recipes")
        bench = Bench(folder, build_model(folder / "model"))
        built(run_here(gated_recipe(bench, {"data.labels": "auto"}), local_only=True))
        for suffix in suffixes:
            small, large = (peak_bytes(folder, suffix, count) for count in (rows // 10, rows))
            growths.append(large / small)
            print(
                f"{suffix}: {file_size_text(small)} for {rows // 10:,} rows, "
                f"{file_size_text(large)} for {rows:,}: {growths[-1]:.2f} times",
                flush=True,
            )
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:] or [*SUFFIXES]))
