"""A teacher's labels against none: python -m benchmarks.teacher DATA FOLDER

DATA holds clinc-banking's train.jsonl and test.jsonl. A teacher is tuned on 20 rows of each intent
and released, and labels the other rows, whose answers are removed. One student is trained on all
the rows, and another on the teacher's few alone. A stopped benchmark resumes from FOLDER.
"""

import argparse
import json
import os
import random
import sys
from pathlib import Path

import yaml

from xtrain_dagster import run
from xtrain_dagster.launching.outcome import Outcome
from xtrain_dagster.recipe.overrides import apply_overrides
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.row import with_reply
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.evaluate.report import Report

RECIPE = Path(__file__).resolve().parents[1] / "recipes" / "clinc-banking.yaml"
SUITE = "intent"
MOST_BEHIND = 2

Rows = list[dict[str, str]]


def split(rows: Rows, each: int) -> tuple[Rows, Rows]:
    """So many of each intent, and the others."""
    rng, chosen = random.Random(0), set()
    for intent in sorted({row["output_text"] for row in rows}):
        places = [n for n, row in enumerate(rows) if row["output_text"] == intent]
        chosen.update(rng.sample(places, each))
    few = [row for n, row in enumerate(rows) if n in chosen]
    return few, [row for n, row in enumerate(rows) if n not in chosen]


def write_rows(path: Path, rows: Rows) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def trained(path: Path, changes: dict[str, object], to: str | None = "eval_report") -> Outcome:
    """Writes the shipped recipe there, with those changes, and runs it."""
    recipe = yaml.safe_load(RECIPE.read_text(encoding="utf-8"))
    changes = {"meta.run_name": path.stem, **changes}
    recipe = apply_overrides(recipe, {name: yaml.safe_dump(v) for name, v in changes.items()})
    path.write_text(yaml.safe_dump(recipe), encoding="utf-8")
    outcome = run(path, to=to)
    # A student that the gate refuses has its scores all the same.
    if not outcome.ok and not (to and outcome.stages[to].path):
        sys.exit(outcome.error)
    seconds = {name: stage.seconds for name, stage in outcome.stages.items() if stage.seconds >= 1}
    print(f"{path.stem}: {seconds}", file=sys.stderr, flush=True)
    return outcome


def report_of(outcome: Outcome) -> Report:
    return Report.read(outcome.stages["eval_report"].path / REPORT)


def written_labels(student: Outcome, removed: Rows) -> dict[str, object]:
    truth = {row["input_text"]: row["output_text"] for row in removed}
    rows = RowTable(student.stages["source_rows"].path)
    written = [n for n, name in enumerate(rows.table["teacher"].to_pylist()) if name]
    turns = [with_reply(rows.row(n)) for n in written if rows.alive[n]]
    right = sum(truth[prompt["content"]] == reply["content"] for *_, prompt, reply in turns)
    return {"prompts": len(removed), "written": len(turns), "right": right / len(removed)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--each", type=int, default=20, help="answered rows of each intent")
    parser.add_argument("--teacher-epochs", type=int, default=2)
    parser.add_argument("--student-epochs", type=int, default=1)
    parser.add_argument("--alone-epochs", type=int, default=3)
    options = parser.parse_args()
    data, folder = options.data.resolve(), options.folder.resolve()
    recipes = folder / "recipes"
    os.environ.update(XTRAIN_HOME=str(folder / "home"), XTRAIN_RECIPES=str(recipes))

    rows = [json.loads(line) for line in (data / "train.jsonl").read_bytes().splitlines()]
    few, removed = split(rows, options.each)
    prompts = [{k: v for k, v in row.items() if k != "output_text"} for row in removed]
    write_rows(recipes / "data" / "answered.jsonl", few)
    write_rows(recipes / "data" / "prompts.jsonl", prompts)
    common = {
        "model.name": options.student,
        "data.labels": "auto",
        "eval.suites": [{"name": SUITE, "path": str(data / "test.jsonl")}],
        # One baseline is scored once for all three.
        "eval.regression.baseline": options.student,
        "train.gradient_checkpointing": False,
        "autotune.enabled": False,
        "quantize.enabled": False,
        "publish.enabled": False,
    }
    # In half the batch, three epochs of the few rows are more steps than the student takes.
    on_few = common | {"data.path": "data/answered.jsonl", "train.batch.per_device": 4}
    tuned = {"model.name": options.teacher, "train.schedule.epochs": options.teacher_epochs}
    taught = {
        "data.path": "data",
        "data.generate": "answers",
        "teacher": "release:teacher",
        "train.schedule.epochs": options.student_epochs,
    }
    longer = {"train.schedule.epochs": options.alone_epochs}
    outcomes = {
        "teacher": trained(recipes / "teacher.yaml", on_few | tuned, to=None),
        "student": trained(recipes / "student.yaml", common | taught),
        "alone": trained(recipes / "alone.yaml", on_few | longer),
    }

    scores = {name: report_of(outcome).scores[SUITE] for name, outcome in outcomes.items()}
    targets = {
        f"the student is within {MOST_BEHIND} points of its teacher": (
            scores["student"] >= scores["teacher"] - MOST_BEHIND - 1e-9
        ),
        "it beats the model that was trained on the answered rows alone": (
            scores["student"] > scores["alone"]
        ),
    }
    found = {
        "scores": scores,
        "the teacher's labels": written_labels(outcomes["student"], removed),
        "side_by_side": report_of(outcomes["student"]).side_by_side[SUITE].model_dump(mode="json"),
        "targets": targets,
    }
    print(json.dumps(found, indent=2))
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
