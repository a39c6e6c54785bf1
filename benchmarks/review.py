"""Whether 100 labels that `xtrain review` chooses teach more than 100 random ones.

python -m benchmarks.review path/to/banking77 --folder WORK

For each seed, a model learns 5 rows of each of 20 intents and answers the other 1,400. Each arm
then hands back the true labels of 100, and trains anew from the base model on all 200. The recipe
has no test, so no gate holds a result back. A finished step is kept in WORK, and not run again.
"""

import argparse
import csv
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path

import yaml
from scipy import stats

from benchmarks.wrong_labels import draw_rows
from xtrain_dagster.stages.evaluate.paired import right_or_wrong

FIRST_ROWS, LABELLED = 5, 100
ARMS = ("review", "random")


def read_csv(path: Path) -> list[dict]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def write_csv(path: Path, rows: list[dict]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        writer.writerows(rows)


def text_of(row: dict) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return row["text"].lstrip("'").strip()


def xtrain(folder: Path, step: str, *arguments: object) -> dict:
    """The real command, in the folder's own home, unless it has finished before."""
    done = folder / f"{step}.json"
    if not done.exists():
        print(f"{folder}: {step}", file=sys.stderr)
        command = [sys.executable, "-m", "xtrain_dagster.cli", *map(str, arguments), "--json"]
        places = {"XTRAIN_HOME": str(folder / "home"), "XTRAIN_RECIPES": str(folder)}
        ran = subprocess.run(
            command, cwd=folder, env=os.environ | places, capture_output=True, text=True
        )
        if ran.returncode:
            raise SystemExit(f"xtrain {arguments[0]} failed in {folder}:\n{ran.stderr[-3000:]}")
        done.write_text(ran.stdout)
    return json.loads(done.read_text())


def recipe(options: argparse.Namespace, seed: int) -> dict:
    return {
        "meta": {"project": "benchmarks", "run_name": "intents", "seed": seed},
        "hardware": {"name": "local"},
        "model": {"name": options.model},
        "data": {
            "source": "local",
            "path": "first.csv",
            "columns": {"input": "text", "output": "category"},
            "labels": "auto",
            "seq_len": 256,
            "packing": False,
            "mix": [{"source": "feedback"}],
        },
        "autotune": {"enabled": False},
        "train": {
            "backend": "trl_local",
            "optimizer": {"lr": 0.001},
            "schedule": {"epochs": options.epochs, "warmup_ratio": 0.1},
            "batch": {"per_device": 4, "grad_accum": 1},
        },
        "eval": {"harness": {"tasks": []}},
        "quantize": {"enabled": False},
    }


def first_release(folder: Path, rows: list[dict], options: argparse.Namespace, seed: int) -> None:
    counts, first, pool = Counter(), [], []
    for row in random.Random(seed).sample(rows, len(rows)):
        counts[row["category"]] += 1
        (first if counts[row["category"]] <= FIRST_ROWS else pool).append(row)
    folder.mkdir(parents=True, exist_ok=True)
    settings, path = yaml.safe_dump(recipe(options, seed)), folder / "intents.yaml"
    if path.exists() and path.read_text() != settings:
        raise SystemExit(f"{folder} was made with other settings. Choose another --folder.")
    path.write_text(settings)
    write_csv(folder / "first.csv", first)
    write_csv(folder / "pool.csv", [{"text": row["text"]} for row in pool])
    xtrain(folder, "first-run", "run", "intents")
    xtrain(folder, "first-answers", "predict", "intents", "pool.csv", "--output", "answered.csv")


def arm(
    folder: Path, truth: dict[str, str], test: list[dict], seed: int
) -> tuple[list[bool], dict]:
    """Which test rows it gets right, and what was handed back."""
    if not folder.exists():
        begun = folder.with_suffix(".begun")
        shutil.rmtree(begun, ignore_errors=True)
        shutil.copytree(folder.with_name("first"), begun, symlinks=True).rename(folder)
    if folder.name == "review":
        sheet = ("--from", "answered.csv", "--rows", LABELLED, "--output", "sheet.csv")
        xtrain(folder, "review", "review", "intents", *sheet)
        chosen = read_csv(folder / "sheet.csv")
    else:
        chosen = random.Random(seed).sample(read_csv(folder / "answered.csv"), LABELLED)
    labelled = [row | {"correction": truth[text_of(row)]} for row in chosen]
    write_csv(folder / "labelled.csv", labelled)
    back = xtrain(folder, "hand-back", "review", "intents", "--read", "labelled.csv")
    xtrain(folder, "run", "run", "intents", "--accept-data")
    write_csv(folder / "test.csv", test)
    scored = xtrain(folder, "score", "predict", "intents", "test.csv", "--output", "scored.csv")
    if scored["release"] != 2 or scored["failed"]:
        raise SystemExit(f"{folder}: the test was not wholly answered by a second release.")
    right = [row["prediction"] == row["category"] for row in read_csv(folder / "scored.csv")]
    suspects = sum(bool(row.get("likelier label")) for row in chosen)
    return right, {"corrected": back["corrected"], "right": back["right"], "suspects": suspects}


def mean_with_interval(values: list[float]) -> dict:
    """Student's, at 95%."""
    mean, interval = statistics.fmean(values), None
    if len(values) > 1:
        half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
        interval = [round(mean - half, 1), round(mean + half, 1)]
    return {"points": round(mean, 2), "interval": interval}


def one_seed(options: argparse.Namespace, seed: int) -> dict:
    rows = draw_rows(options.banking77 / "train.csv", seed)
    folder = options.folder.absolute() / f"seed-{seed}"
    truth = {text_of(row): row["category"] for row in rows}
    intents = set(truth.values())
    test = [row for row in read_csv(options.banking77 / "test.csv") if row["category"] in intents]
    first_release(folder / "first", rows, options, seed)
    pool = read_csv(folder / "first" / "answered.csv")
    before = statistics.fmean(row["prediction"] == truth[text_of(row)] for row in pool)
    found = {"seed": seed, "test_rows": len(test), "first_on_the_pool": round(100 * before, 1)}
    right = {}
    for name in ARMS:
        right[name], handed_back = arm(folder / name, truth, test, seed)
        found[name] = {"score": round(100 * statistics.fmean(right[name]), 1), **handed_back}
    pairs = Counter(zip(right["review"], right["random"], strict=True))
    paired = right_or_wrong(pairs[False, True], pairs[True, False], len(test), alpha=0.05)
    interval = [round(end, 1) for end in paired.interval]
    return found | {"difference": {"points": round(paired.delta, 2), "interval": interval}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("banking77", type=Path, help="the folder of its train.csv and test.csv")
    parser.add_argument("--folder", type=Path, required=True, help="where the work is kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    seeds = []
    for seed in options.seeds:
        seeds.append(one_seed(options, seed))
        print(json.dumps(seeds[-1]), flush=True)
    # A seed's own interval is over test rows. Only this one counts the luck of draws and training.
    over_seeds = mean_with_interval([each["difference"]["points"] for each in seeds])
    print(json.dumps({"review_less_random_over_seeds": over_seeds}))


if __name__ == "__main__":
    main()
