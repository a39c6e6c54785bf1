"""What a long log of feedback costs: python -m benchmarks.feedback [ENTRIES]

It reads the same corrections from a file and from feedback, and then 100 more from feedback. Each
is timed from pinning to `source_rows`. The rows are made up.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import yaml

from benchmarks.data_runs import MODEL, write_rows
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data import ingest  # noqa: F401  # So that no import is timed.
from xtrain_dagster.stages.data.dedupe.exact import drop_superseded
from xtrain_dagster.stages.data.dedupe.overruled import drop_overruled
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_stamp
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.store import Store
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog

MORE = 100


def main(count: int, folder: Path) -> None:
    home, rng = Home(folder / "home"), random.Random(0)
    prompts = [" ".join(f"word{rng.randrange(5000)}" for _ in range(12)) for _ in range(count // 2)]
    rows = [
        {"prompt": rng.choice(prompts), "completion": f"label {rng.randrange(20)}"}
        for _ in range(count + MORE)
    ]
    write_rows(folder / "rows.jsonl", rows[:count])
    log = FeedbackLog(home, "served")
    log.add(map(_entry, range(count), rows))
    of_file = _invocation(folder / "file.yaml", {"source": "local", "path": "rows.jsonl"}, home)
    served = _invocation(folder / "served.yaml", {"source": "feedback"}, home)

    base = _seconds(partial(_read, of_file))
    print(f"{count:,} rows from a file: {base:.2f} s")

    def report(what: str, work: Callable[[], object]) -> None:
        seconds = _seconds(work)
        print(f"{what}: {seconds:.2f} s, {seconds / base:.2f} times that")

    report("as feedback", partial(_read, served))
    report("nothing new", partial(_read, served))
    log.add(map(_entry, range(count, count + MORE), rows[count:]))
    report(f"{MORE} entries more", partial(_read, served))
    report("the sensor's look", partial(feedback_stamp, served.file, home))
    report("deciding which entries win", partial(_decide, RowTable(_read(served))))


def _entry(number: int, row: dict[str, str]) -> Feedback:
    return Feedback(
        id=f"chatcmpl-{number:032x}",
        at=datetime.now(UTC),
        origin="server",
        messages=({"role": "user", "content": row["prompt"]},),
        answer={"role": "assistant", "content": "another label"},
        correction={"role": "assistant", "content": row["completion"]},
    )


def _invocation(path: Path, data: dict[str, str], home: Home) -> Invocation:
    meta = {"project": "benchmarks", "run_name": "feedback"}
    path.write_text(yaml.safe_dump({"meta": meta, "model": {"name": MODEL}, "data": data}), "utf-8")
    return Invocation(load_recipe(path), home, Store(home.store), Device(kind="cpu", name="any"))


def _read(invocation: Invocation) -> Path:
    builder = Builder(STAGES, invocation, [SOURCE_ROWS.name])
    entry, _ = builder.obtain(SOURCE_ROWS, lambda each, job: run_build(each.build, job, Silence()))
    return entry.path


def _decide(table: RowTable) -> None:
    drop_superseded(table, table.read_from(role="own"))
    drop_overruled(table, table.read_from(role="mixed"), are_labels=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 100_000, Path(scratch))
