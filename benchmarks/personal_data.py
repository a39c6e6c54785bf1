"""How much marked personal data is replaced, and how many rows of other data are altered.

python benchmarks/personal_data.py path/to/personal-data/texts.jsonl path/to/banking77 path/to/gsm8k

The first file has `text` and `spans`, each with its `kind`, `start` and `end`, as Presidio names
them. The others are files or folders of CSV, JSON, JSONL or text that hold no personal data.
"""

import argparse
import csv
import gzip
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe

MARKED = {
    "EMAIL_ADDRESS": "email",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "US_SSN": "ssn",
    "IP_ADDRESS": "ip",
    "PHONE_NUMBER": "phone",
    "PERSON": "name",
}
PLACEHOLDER = re.compile("|".join(map(re.escape, PLACEHOLDERS.values())))


def redactor_for(*, names: bool) -> Redactor:
    meta, data = {"project": "p", "run_name": "r"}, {"source": "local", "path": "."}
    fields = {"meta": meta, "model": {"name": "m"}, "data": data | {"redact": {"names": names}}}
    recipe = Recipe.model_validate(fields)
    file = RecipeFile(name="p", path=Path.cwd() / "p.yaml", sha256="", recipe=recipe)
    redaction = pin_redaction(file, Home.from_environment())
    assert redaction is not None
    return Redactor(redaction)


def replaced_spans(text: str, redacted: str) -> list[tuple[int, int]]:
    pattern = "(.+?)".join(map(re.escape, PLACEHOLDER.split(redacted)))
    match = re.fullmatch(pattern, text, re.DOTALL)
    assert match is not None, "only values are replaced"
    return [match.span(n + 1) for n in range(len(match.groups()))]


def recall(path: Path, redactor: Redactor) -> dict[str, tuple[int, int]]:
    """By kind, the values of which no letter or digit is left, and all values."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    gone, marked = Counter[str](), Counter[str]()
    for row, redacted in zip(rows, redactor.texts([row["text"] for row in rows]), strict=True):
        text = row["text"]
        replaced = {n for span in replaced_spans(text, redacted) for n in range(*span)}
        for span in row["spans"]:
            places = range(span["start"], span["end"])
            marked[span["kind"]] += 1
            gone[span["kind"]] += all(n in replaced for n in places if text[n].isalnum())
    return {ours: (gone[theirs], marked[theirs]) for theirs, ours in MARKED.items()}


def rows_of(path: Path) -> Iterator[Any]:
    """A text's rows are its paragraphs. A JSON object's are the items of its lists."""
    if path.is_dir():
        for each in sorted(path.iterdir()):
            yield from rows_of(each)
        return
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="") as file:
        if ".csv" in path.suffixes:
            yield from ([*row.values()] for row in csv.DictReader(file))
        elif ".jsonl" in path.suffixes:
            yield from ([*json.loads(line).values()] for line in file)
        elif ".json" in path.suffixes:
            whole = json.load(file)
            for rows in whole.values() if isinstance(whole, dict) else [whole]:
                yield from rows
        else:
            yield from filter(str.strip, file.read().split("\n\n"))


def altered(path: Path, redactor: Redactor) -> tuple[int, int, Counter[str]]:
    counts = Counter[str]()
    changes = [redactor.value(row, counts) != row for row in rows_of(path)]
    return sum(changes), len(changes), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("marked", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    parser.add_argument("--names", action="store_true", help="in the marked file, by the model")
    options = parser.parse_args()
    print("| Kind | Replaced | Of | Share |\n| --- | --- | --- | --- |")
    for kind, (gone, total) in recall(options.marked, redactor_for(names=options.names)).items():
        if total and (options.names or kind != "name"):
            print(f"| {kind} | {gone} | {total} | {gone / total:.1%} |")
    print("\n| Data | Rows altered | Of | Share | Values |\n| --- | --- | --- | --- | --- |")
    for path in options.others:
        changed, total, counts = altered(path, redactor_for(names=False))
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        print(f"| {path.name} | {changed} | {total:,} | {changed / total:.2%} | {kinds} |")


if __name__ == "__main__":
    main()
