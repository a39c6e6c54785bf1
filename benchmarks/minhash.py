"""The MinHash pass against datasketch and rensa: python -m benchmarks.minhash DOLLY.jsonl

All start from the same normalised texts and end with the rows to drop, on one core, with
5-character shingles, 128 permutations and 16 bands. Only xtrain confirms its candidates.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import datasketch
import rensa

from xtrain_dagster.stages.data.dedupe.minhash import (
    PERMUTATIONS,
    SHINGLE,
    choose_bands,
    near_duplicates,
    signatures,
)
from xtrain_dagster.stages.data.dedupe.same_answer import same_answer
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.rows_file import read_parsed
from xtrain_dagster.stages.data.wording import whole_text

THRESHOLD = 0.85
BANDS, WIDTH = choose_bands(THRESHOLD)
ROUNDS = 3


def shingled(text: str) -> list[str]:
    """With its repeats: leaving them in is quicker for rensa than building a set."""
    return [text[at : at + SHINGLE] for at in range(max(1, len(text) - SHINGLE + 1))]


def with_xtrain(texts: list[str], rows: list[Row]) -> int:
    found = near_duplicates(
        signatures(texts), THRESHOLD, texts.__getitem__, lambda a, b: same_answer(rows[a], rows[b])
    )
    return len(list(found))


def with_datasketch(texts: list[str], rows: list[Row]) -> int:
    sets = ({each.encode() for each in shingled(text)} for text in texts)
    index = datasketch.MinHashLSH(num_perm=PERMUTATIONS, params=(BANDS, WIDTH))
    dropped = 0
    for number, sketch in enumerate(datasketch.MinHash.bulk(sets, num_perm=PERMUTATIONS)):
        if index.query(sketch):
            dropped += 1
        else:
            index.insert(number, sketch, check_duplication=False)
    return dropped


def with_rensa(texts: list[str], rows: list[Row]) -> int:
    index, dropped = rensa.RMinHashLSH(THRESHOLD, PERMUTATIONS, BANDS), 0
    for number, text in enumerate(texts):
        sketch = rensa.RMinHash(PERMUTATIONS, 1)
        sketch.update(shingled(text))
        if index.query(sketch):
            dropped += 1
        else:
            index.insert(number, sketch)
    return dropped


def with_rensa_matrix(texts: list[str], rows: list[Row]) -> int:
    matrix = rensa.RMinHash.digest_matrix_from_token_sets(map(shingled, texts), PERMUTATIONS, 1)
    index = rensa.RMinHashLSH(THRESHOLD, PERMUTATIONS, BANDS)
    return sum(index.insert_matrix_and_query_duplicate_flags(matrix))


CONTENDERS: dict[str, Callable[[list[str], list[Row]], int]] = {
    "xtrain, confirmed": with_xtrain,
    "datasketch, bulk": with_datasketch,
    "rensa, row by row": with_rensa,
    "rensa, matrix": with_rensa_matrix,
}


def main(path: Path) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rows = [each.as_row() for each in read_parsed(path)]
    texts = [whole_text(row) for row in rows]
    best = dict.fromkeys(CONTENDERS, float("inf"))
    dropped = {}
    for _ in range(ROUNDS):
        for name, contender in CONTENDERS.items():
            start = time.perf_counter()
            dropped[name] = contender(texts, rows)
            best[name] = min(best[name], time.perf_counter() - start)
    print(f"{len(rows):,} rows, best of {ROUNDS}")
    for name, seconds in best.items():
        print(
            f"{name:20} {len(rows) / seconds:8,.0f} rows/s  {dropped[name]:4} flagged  "
            f"xtrain is {seconds / best['xtrain, confirmed']:.1f} times as fast"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
