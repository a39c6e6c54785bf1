"""Eight weekly exports through `init`'s recipe: python -m benchmarks.weekly_exports CSV WORK [SEED]

CSV is Banking77's train.csv. The seed draws five intents, one of them a third as common as the
others, and a sixth that arrives in week 3. Week 4 gives the rare intent another's label, and week 6
has its labels shifted by a row. A bad export is taken away again, as an operator would.
"""

import csv
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

FIRST_WEEK, LATER_WEEKS = 200, 80
NEW_INTENT, MISLABELLED, SHIFTED = 3, 4, 6
ROWS_NEEDED = 170

Row = tuple[str, str]


def exports(source: Path, seed: int) -> list[list[Row]]:
    rng, texts = random.Random(seed), defaultdict[str, list[str]](list)
    with source.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            texts[row["category"]].append(row["text"])
    *common, rare, late = rng.sample(
        sorted(k for k, v in texts.items() if len(v) >= ROWS_NEEDED), 6
    )
    for each in texts.values():
        rng.shuffle(each)
    weeks = []
    for week in range(1, 9):
        weights = dict.fromkeys([*common, *([late] if week >= NEW_INTENT else [])], 3) | {rare: 1}
        unit = (FIRST_WEEK if week == 1 else LATER_WEEKS) / sum(weights.values())
        rows = [(texts[k].pop(), k) for k, w in weights.items() for _ in range(round(w * unit))]
        rng.shuffle(rows)
        if week == MISLABELLED:
            rows = [(text, common[0] if label == rare else label) for text, label in rows]
        if week == SHIFTED:
            rows = [(text, rows[n - 1][1]) for n, (text, _) in enumerate(rows)]
        weeks.append(rows)
    print(f"Common: {', '.join(common)}. Rare: {rare}. From week {NEW_INTENT}: {late}.")
    return weeks


def xtrain(work: Path, *arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "xtrain_dagster.cli", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=work, capture_output=True).stdout)


def main(source: Path, work: Path, seed: int) -> None:
    (work / "exports").mkdir(parents=True)
    for week, rows in enumerate(exports(source, seed), 1):
        path = work / "exports" / f"week{week}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "category"), *rows])
        if week == 1:
            xtrain(work, "init", "exports")
        outcome = xtrain(work, "run", "exports")
        stages = outcome["stages"]
        print(f"\nWeek {week}: exit code {outcome['exit_code']}, {stages['checkpoint']['status']}")
        scored = stages["eval_report"]["metrics"]
        lines = [*stages["token_shards"]["notices"], *scored.get("against_live", ())]
        print(outcome["error"] or "\n".join(lines) or scored["tasks"], flush=True)
        if week in (MISLABELLED, SHIFTED):
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
