"""A warm start against a full retrain: python -m benchmarks.warm_start CLINC_FOLDER WORK_FOLDER

Release 1 is trained on 95% of train.jsonl. The rest then arrives, and is learned both ways.
"""

import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import yaml

import xtrain_dagster

NEW_SHARE = 0.05
RECIPE = Path(__file__).parents[1] / "recipes" / "clinc-banking.yaml"


def measure(recipe: Path, to: str | None, **overrides: object) -> dict[str, Any]:
    outcome = xtrain_dagster.run(recipe, to=to, overrides=overrides)
    if not outcome.ok:
        sys.exit(outcome.error)
    tasks: Any = outcome.stages["eval_report"].metrics["tasks"]
    return {**outcome.stages["checkpoint"].metrics, "score": tasks["intent"]["score"]}


def main(data: Path, work: Path) -> None:
    rows = (data / "train.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    random.Random(0).shuffle(rows)
    new, folder = round(len(rows) * NEW_SHARE), work / "rows"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    content = yaml.safe_load(RECIPE.read_text(encoding="utf-8"))
    content["data"]["path"] = str(folder)
    content["eval"]["suites"][0]["path"] = str(data / "test.jsonl")
    content["train"]["warm_start"] = True
    content["quantize"] = {"enabled": False}
    recipe = work / "growing.yaml"
    recipe.write_text(yaml.safe_dump(content), encoding="utf-8")
    os.environ["XTRAIN_HOME"] = str(work / "home")
    os.chdir(work)

    (folder / "1-old.jsonl").write_text("".join(rows[new:]), encoding="utf-8")
    runs = {"release 1": measure(recipe, None)}
    (folder / "2-new.jsonl").write_text("".join(rows[:new]), encoding="utf-8")
    warm = runs["warm start"] = measure(recipe, "eval_report")
    full = runs["full retrain"] = measure(recipe, "eval_report", **{"train.warm_start": False})
    if "warm_start" not in warm or "warm_start" in full:
        sys.exit("The warm start was refused, or did not take place.")
    for name, run in runs.items():
        facts = f"{run['train_rows']:5} rows {run['tokens']:7} tokens {run['train_runtime']:6.1f} s"
        print(f"{name:14}{facts}  exact match {run['score']:.1f}")
    print(f"training time, warm / full: {warm['train_runtime'] / full['train_runtime']:.0%}")
    print(f"score, warm - full: {warm['score'] - full['score']:+.1f} points")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
