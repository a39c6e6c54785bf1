"""Planted wrong labels among the suspects: python -m benchmarks.wrong_labels CSV FIRST_SEED SEEDS

CSV is Banking77's train.csv. Each seed draws 1,500 rows of 20 intents, and changes 5% of their
labels at random. The stages are built in this process, with the recipe's defaults.
"""

import csv
import random
import sys
import tempfile
from pathlib import Path
from statistics import mean

import yaml

from benchmarks.data_runs import MODEL, write_rows
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.builder import Builder
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data.stages import DATASET_SHARDS
from xtrain_dagster.stages.data.wrong_labels.listing import read_suspects
from xtrain_dagster.store.store import Store

ROWS, INTENTS, CHANGED = 1500, 20, 75


def draw_rows(banking77: Path, seed: int) -> list[dict[str, str]]:
    with banking77.open(newline="", encoding="utf-8") as file:
        rng, rows = random.Random(seed), [*csv.DictReader(file)]
    intents = rng.sample(sorted({row["category"] for row in rows}), INTENTS)
    return rng.sample([row for row in rows if row["category"] in intents], ROWS)


def suspected_lines(rows: list[dict[str, str]], work: Path) -> set[int]:
    write_rows(work / "rows.jsonl", rows)
    data = {"source": "local", "path": "rows.jsonl", "labels": "auto", "test_split": 0.1}
    content = {
        "meta": {"project": "benchmarks", "run_name": "labels"},
        "hardware": {"name": "local"},
        "model": {"name": MODEL},
        "data": data | {"columns": {"input": "text", "output": "category"}},
        "eval": {
            "harness": {"tasks": []},
            "suites": [{"name": "intents", "metric": "exact_match"}],
        },
    }
    (recipe := work / "labels.yaml").write_text(yaml.safe_dump(content), encoding="utf-8")
    home, device = Home(work / "home"), Device(kind="cpu", name="any")
    invocation = Invocation(load_recipe(recipe), home, Store(home.store), device)
    builder = Builder(STAGES, invocation, [DATASET_SHARDS.name])
    for stage in builder.lineage([DATASET_SHARDS.name]):
        entry, _ = builder.obtain(stage, lambda each, job: run_build(each.build, job, Silence()))
    return {each.line for each in read_suspects(entry.path)}


def main(source: Path, seeds: range) -> None:
    results = []
    for seed in seeds:
        rng, rows = random.Random(f"changes {seed}"), draw_rows(source, seed)
        intents, planted = {row["category"] for row in rows}, {*rng.sample(range(ROWS), CHANGED)}
        changed = [
            row | {"category": rng.choice(sorted(intents - {row["category"]}))}
            if n in planted
            else row
            for n, row in enumerate(rows)
        ]
        with tempfile.TemporaryDirectory() as work:
            found, unchanged = (suspected_lines(each, Path(work)) for each in (changed, rows))
        hits = sum(line - 1 in planted for line in found)
        results.append((hits / CHANGED, hits / len(found), len(unchanged)))
        print(f"Seed {seed}: {described(*results[-1])}")
    print(f"Mean: {described(*map(mean, zip(*results, strict=True)))}")
    met = sum(found >= 0.9 and planted >= 0.7 for found, planted, _ in results)
    print(f"{met} of {len(results)} seeds reach 90% found and 70% planted.")


def described(found: float, planted: float, unchanged: float) -> str:
    return (
        f"{found:.1%} found, {planted:.1%} of the suspects planted; "
        f"{unchanged:.0f} suspects with no label changed."
    )


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    main(Path(sys.argv[1]), range(first, first + count))
