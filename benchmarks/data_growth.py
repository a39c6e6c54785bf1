"""What new rows cost: python -m benchmarks.data_growth DOLLY.jsonl [FOLDER STEP]

With both dedupe passes on, `grow` runs all but 1% of the rows, then adds that 1% as a new file,
then a file of duplicates. `compare` runs the same files from nothing, and is not timed. With no
FOLDER, both steps run in a temporary one.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.data_runs import run_to_tokens, write_rows
from xtrain_dagster.base.hashing import hash_file

DEDUPE = {"minhash": True, "semdedup": True}


def grow(path: Path, folder: Path) -> None:
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    files, home, new = folder / "rows", folder / "grown", len(rows) // 101 + 1
    if files.exists() or home.exists():
        sys.exit(f"{folder} has been used, so the first run would not be a first.")
    write_rows(files / "1.jsonl", rows[:-new])
    first = run_to_tokens(files, home, DEDUPE)
    print(f"first run: {first}", flush=True)
    write_rows(files / "2.jsonl", rows[-new:])
    second = run_to_tokens(files, home, DEDUPE)
    print(f"{new} rows more: {second}\nThat is {second.seconds / first.seconds:.1%} of the first.")
    write_rows(files / "3.jsonl", rows[:new] + [_shouted(row) for row in rows[:new]])
    third = run_to_tokens(files, home, DEDUPE)
    print(f"duplicates: {third}\ntoken_shards was {third.stages['token_shards']['status']}.")
    (files / "3.jsonl").unlink()


def compare(path: Path, folder: Path) -> None:
    grown, fresh = (_shards(folder / "rows", folder / home) for home in ("grown", "fresh"))
    verdict = "identical to" if grown == fresh else "DIFFERENT from"
    print(f"The {len(grown)} Parquet files are {verdict} those of a run from nothing.")


def _shards(files: Path, home: Path) -> dict[str, str]:
    return {
        f"{name}/{path.name}": hash_file(path)
        for name, stage in run_to_tokens(files, home, DEDUPE).stages.items()
        for path in Path(stage["path"]).glob("*.parquet")
    }


def _shouted(row: dict[str, str]) -> dict[str, str]:
    return row | {"instruction": row["instruction"].upper()}


if __name__ == "__main__":
    if sys.argv[2:]:
        {"grow": grow, "compare": compare}[sys.argv[3]](Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            grow(Path(sys.argv[1]), Path(scratch))
            compare(Path(sys.argv[1]), Path(scratch))
