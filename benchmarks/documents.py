"""What a student learns from the questions that a teacher writes on some of XQuAD's documents.

python benchmarks/documents.py path/to/xquad HuggingFaceTB/SmolLM2-1.7B-Instruct out/documents

The folder holds documents/*.md, and people's questions on them in questions.jsonl, each with its
`document`, `question` and `answer`. The student is asked those without the documents.
"""

import argparse
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import yaml

import xtrain_dagster
from xtrain_dagster.launching.outcome import Outcome
from xtrain_dagster.stages.data.parts import read_parts
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

DOCUMENTS = (
    "Amazon_rainforest",
    "Apollo_program",
    "Fresno__California",
    "Martin_Luther",
    "Normans",
    "Oxygen",
)
SUITE = "people"


def write_recipe(options: argparse.Namespace, questions: list[dict[str, str]]) -> Path:
    folder = options.out / "documents"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in options.documents:
        shutil.copyfile(options.xquad / "documents" / f"{name}.md", folder / f"{name}.md")
    rows = ({"question": each["question"], "answer": each["answer"]} for each in questions)
    (options.out / "people.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    endpoint = {"url": options.url, "concurrency": options.concurrency} if options.url else {}
    recipe = {
        "meta": {"project": "benchmarks", "run_name": "documents"},
        "hardware": {"name": "local"},
        "autotune": {"enabled": False},
        "model": {"name": options.student},
        "teacher": {"model": options.teacher, "max_tokens": 100 * options.questions, **endpoint},
        "data": {
            "source": "local",
            "path": "documents",
            "generate": "questions",
            "questions_per_passage": options.questions,
            "system_prompt": "Answer in a few words.",
            "seq_len": 256,
            "packing": False,
        },
        "train": {
            "backend": "trl_local",
            "method": {"kind": "lora", "r": 16, "alpha": 32},
            "optimizer": {"lr": 0.001},
            "schedule": {"epochs": options.epochs, "warmup_ratio": 0.1},
            "batch": {"per_device": 8, "grad_accum": 1},
        },
        "eval": {
            "harness": {"tasks": []},
            "suites": [{"name": SUITE, "path": "people.jsonl", "metric": "contains"}],
            "max_new_tokens": 32,
        },
        "quantize": {"enabled": False},
    }
    (path := options.out / "documents.yaml").write_text(yaml.safe_dump(recipe))
    return path


def token_f1(answer: str, reference: str) -> float:
    """Over words in lower case, without punctuation and articles."""

    def words(text: str) -> Counter[str]:
        found = re.sub(r"[^\w\s]", "", text.lower()).split()
        return Counter(word for word in found if word not in ("a", "an", "the"))

    ours, theirs = words(answer), words(reference)
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def folder_of(outcome: Outcome, stage: str) -> Path:
    if (path := outcome.stages[stage].path) is None:
        raise SystemExit(f"{stage} was not built: {outcome.error}")
    return path


def scores(outcome: Outcome, stage: str, references: list[str]) -> dict[str, float]:
    found = ModelScores.read(folder_of(outcome, stage) / SCORES).tasks[SUITE]
    f1 = [token_f1(*pair) for pair in zip(found.answers, references, strict=True)]
    return {"contains": sum(found.values) / sum(found.weights), "token_f1": 100 * sum(f1) / len(f1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("xquad", type=Path)
    parser.add_argument("teacher", help="a model's name; with --url, its name there")
    parser.add_argument("out", type=Path, help="for the recipe, its data and its home")
    parser.add_argument("--url", help="an OpenAI-compatible endpoint")
    parser.add_argument("--concurrency", type=int, default=2, help="requests to it at once")
    parser.add_argument("--documents", nargs="+", default=DOCUMENTS, help="without their .md")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=3, help="on each passage")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    lines = (options.xquad / "questions.jsonl").read_bytes().splitlines()
    questions = [q for q in map(json.loads, lines) if Path(q["document"]).stem in options.documents]
    os.environ["XTRAIN_HOME"] = str(options.out.resolve() / "home")
    outcome = xtrain_dagster.run(write_recipe(options, questions), to="eval_report")

    parts = read_parts(folder_of(outcome, "source_rows"))
    rows = {part.name: table["reason"].null_count for part, table in parts.items()}
    references = [each["answer"] for each in questions]
    figures = {
        "rows": rows,
        "written": outcome.stages["written_rows"].metrics,
        "dataset": outcome.stages["dataset_shards"].metrics,
        "notices": [each for stage in outcome.stages.values() for each in stage.notices],
        "questions": len(references),
        "before": scores(outcome, "baseline_report", references),
        "after": scores(outcome, "eval_report", references),
        "refusal": outcome.error,
    }
    print(json.dumps(figures, indent=2))
    return 0 if len(rows) == len(options.documents) and all(rows.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
