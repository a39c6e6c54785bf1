"""The rows that an entry of `data.exclude` names itself, and not as copies."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.arrow_files import Gather
from xtrain_dagster.stages.data.exclude_file import is_answer_id
from xtrain_dagster.stages.data.excluded_hashes import ANY_ANSWER, Exclusions
from xtrain_dagster.stages.data.quotes import (
    COMMON_ROWS,
)
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.verdicts import read_verdict
from xtrain_dagster.stages.data.wording import answer_text, fingerprint
from xtrain_dagster.stages.data.written import UNANSWERED
from xtrain_dagster.traffic.captures import answer_id

MOST_CHOICES = 128


def _names(entry: str) -> list[str]:
    """A completion's id stands for each of its choices."""
    choices = range(MOST_CHOICES if is_answer_id(entry) else 1)
    return [answer_id(entry, choice) for choice in choices]


def listed_rows(
    table: pa.Table, exclusions: Exclusions
) -> Iterator[tuple[int, str, frozenset[tuple[int, int]]]]:
    """Each row's position and entry, and the hashes of its exchange that tell it from others."""
    ids, exchanges = exclusions.by_id(), exclusions.by_exchange()
    by_prompt = {prompt: entry for (prompt, _), entry in exchanges.items()}
    keys = {fingerprint(name): entry for entry in exclusions.known for name in _names(entry)}
    prompts = pa.array({prompt for prompt, _ in exchanges if prompt < 2**63}, pa.int64())
    lookups = {"id": pa.array([*ids], pa.string()), "key": pa.array([*keys], pa.int64())}
    is_likely = np.zeros(table.num_rows, bool)
    for name, values in (lookups | {"prompt": prompts, "raw_prompt": prompts}).items():
        is_likely |= np.asarray(pc.is_in(table[name], values, skip_nulls=True), bool)
    positions = np.flatnonzero(is_likely & np.asarray(table["row"].is_valid(), bool))
    names = ["id", "key", "prompt", "answer", "raw_prompt", "raw_answer", "reason", "teacher"]
    hashes = table.select([*names, "found"])
    likely = Gather(hashes).take(positions).to_pylist()
    rows_with: dict[tuple[str, int], set[str]] = defaultdict(set)
    for column in ("prompt", "raw_prompt"):
        values = pa.array({row[column] for row in likely} - {None}, pa.int64())
        sharing = hashes.filter(pc.is_in(table[column], values, skip_nulls=True))
        for each in sharing.select([column, "id", "found"]).to_pylist():
            # However often a prompt was judged, and whatever was said, it counts once.
            verdict = read_verdict(each["found"])
            rows_with[column, each[column]].add(verdict.context if verdict else each["id"])
    for at, row in zip(positions.tolist(), likely, strict=True):
        if row["answer"] is None:  # Format 1 has no such column.
            row["answer"] = fingerprint(answer_text(load_row(row["id"], table["row"][at].as_py())))
        # A fixed question, with the ticket in the system turn or in the transform, tells nothing.
        telling = frozenset(
            (row[prompt], row[answer])
            for prompt, answer in (("prompt", "answer"), ("raw_prompt", "raw_answer"))
            if row[answer] is not None and len(rows_with[prompt, row[prompt]]) <= COMMON_ROWS
        )
        entries = [ids.get(row["id"]), keys.get(row["key"])]
        for prompt, answer in sorted(telling):
            entries += [exchanges.get((prompt, answer)), exchanges.get((prompt, ANY_ANSWER))]
            # The answer of these tells nothing.
            if row["teacher"] or row["reason"] == UNANSWERED or read_verdict(row["found"]):
                entries.append(by_prompt.get(prompt))
        if entry := next(filter(None, entries), None):
            yield at, entry, telling
