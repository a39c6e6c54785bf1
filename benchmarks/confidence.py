"""A live release's confidence on CLINC150: out-of-scope queries against those of its own intents.

python benchmarks/confidence.py clinc-banking path/to/clinc150/data_full.json

The release's labels must be intents of CLINC150. If its gate was calibrated on the test queries,
their error here is that of a fit to themselves, so the validation queries' is given too.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np

import xtrain_dagster
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import open_recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.evaluate.confidence import calibration_error

MOST_ERROR = 0.05


def answer(recipe: str, queries: dict[str, list[list[str]]]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        file, output = Path(folder, "queries.jsonl"), Path(folder, "answers.jsonl")
        rows = [
            {"query": query, "intent": intent, "split": split}
            for split, pairs in queries.items()
            for query, intent in pairs
        ]
        file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        xtrain_dagster.predict(recipe, file, output, input_column="query")
        return [json.loads(line) for line in output.read_bytes().splitlines()]


def figures(rows: list[dict], labels: tuple[str, ...]) -> dict:
    confidence = np.array([row["confidence"] for row in rows])
    right = np.array([row["prediction"] == row["intent"] for row in rows], float)
    return {
        "queries": len(rows),
        "answered_with_a_label": sum(row["prediction"] in labels for row in rows),
        "accuracy": right.mean(),
        "median_confidence": np.median(confidence),
        "tenth_percentile": np.percentile(confidence, 10),
        "at_least_0.9": np.mean(confidence >= 0.9),
        "calibration_error": calibration_error(confidence, right),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe")
    parser.add_argument("clinc150", type=Path, help="its data_full.json")
    parser.add_argument("--sample", type=int, help="so many queries of each split, and not all")
    options = parser.parse_args()

    registry = Registry.of(Home.from_environment(), open_recipe(options.recipe).name)
    number = registry.live_number()
    if number is None or not (release := open_release(registry.folder(number))).answering.labels:
        parser.error(f"{options.recipe} has no live release with labels")
    labels, data = release.answering.labels, json.loads(options.clinc150.read_bytes())
    queries = {name: [pair for pair in data[name] if pair[1] in labels] for name in ("test", "val")}
    if not queries["test"]:
        parser.error(f"no label of release {number} is an intent of CLINC150")
    queries["oos_test"] = data["oos_test"]
    for name, pairs in queries.items():
        queries[name] = random.Random(0).sample(
            pairs, min(len(pairs), options.sample or len(pairs))
        )

    rows = answer(options.recipe, queries)
    found = {name: figures([r for r in rows if r["split"] == name], labels) for name in queries}
    inside, outside = found["test"], found["oos_test"]
    report = registry.folder(number) / "reports" / release.listing.last_gate / "report.json"
    gate = json.loads(report.read_bytes())["confidence"]
    targets = {
        "every out-of-scope answer is a label": outside["answered_with_a_label"]
        == outside["queries"],
        "their median confidence is below the test's tenth percentile": bool(
            outside["median_confidence"] < inside["tenth_percentile"]
        ),
        f"the test's calibration error is at most {MOST_ERROR}": (
            inside["calibration_error"] <= MOST_ERROR
        ),
    }
    print(json.dumps({"release": number, **found, "gate": gate, "targets": targets}, indent=2))
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
