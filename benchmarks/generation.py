"""The time and memory of a teacher's answers: python -m benchmarks.generation PROMPTS

`xtrain run --to source_rows` asks an instant server on loopback for a tenth of PROMPTS and then, in
another home, for all of them. Each prompt has 1,000 characters of its own, so that any which stayed
in memory would show. The time from the first request to the last is given too, since starting the
command is much of the smaller run.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.predict_memory import MOST_GROWTH, PEAK
from tests.product import XTRAIN
from tests.teacher import endpoint, prompt_of
from tests.tiny import SMOL
from xtrain_dagster.base.numbers import file_size_text

MOST_SLOWDOWN = 12


def measure(folder: Path, count: int) -> tuple[float, float, int]:
    """The seconds of the command, those of its asking, and the peak bytes of any process."""
    rng, times = random.Random(0), []
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(count):
            print(json.dumps({"prompt": rng.randbytes(500).hex()}), file=file)

    def answer(body: dict) -> str:
        times.append(time.monotonic())
        return prompt_of(body)[:200]

    with endpoint(answer) as server:
        recipe = {
            "meta": {"project": "benchmarks", "run_name": "generation"},
            "hardware": {"name": "local", "gpus": 0},
            "model": {"name": SMOL},
            "teacher": server.section,
            "data": {"source": "local", "path": "prompts.jsonl", "generate": "answers"},
        }
        (path := folder / "generation.yaml").write_text(yaml.safe_dump(recipe))
        command = [sys.executable, "-c", PEAK, *XTRAIN, "run", str(path), "--to", "source_rows"]
        began = time.monotonic()
        peak = int(
            subprocess.check_output(command, env=os.environ | {"XTRAIN_HOME": f"{folder}/home"})
        )
        seconds = time.monotonic() - began
    if len(times) != count:
        sys.exit(f"{count:,} prompts made {len(times):,} requests.")
    return seconds, times[-1] - times[0], peak if sys.platform == "darwin" else 1024 * peak


def main(prompts: int) -> int:
    results = []
    for count in (prompts // 10, prompts):
        with tempfile.TemporaryDirectory() as scratch:
            seconds, asking, peak = measure(Path(scratch), count)
        results.append((seconds, asking, peak))
        took = f"{seconds:.1f} s, of which {asking:.1f} s asking"
        print(f"{count:,} prompts: {took}, in {file_size_text(peak)}", flush=True)
    whole, asking, memory = (large / small for small, large in zip(*results, strict=True))
    print(f"{whole:.1f} times as long ({asking:.1f} asking), in {memory:.2f} times the memory")
    return int(max(whole, asking) > MOST_SLOWDOWN or memory > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
