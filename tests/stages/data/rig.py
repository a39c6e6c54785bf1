"""Reading files and rows, and looking into what the data stages built."""

import io
import json
import random

import pyarrow.parquet as pq
import pytest

from tests.tiny import FILLERS
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.shards import read_split


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def system(text):
    return {"role": "system", "content": text}


def qa(prompt, completion, **more):
    return {"prompt": prompt, "completion": completion, **more}


def parse(record, kind="conversation", **rules):
    return parse_record(1, json.dumps(record), ParseRules(kind=kind, **rules))


def row_of(record, kind="conversation", **rules):
    (parsed,) = parse(record, kind, **rules)
    assert parsed.reason is None, parsed.detail
    return load_row(parsed.id, parsed.row)


def read(content, name, kind="conversation", columns=None):
    """Every record of a file with these bytes, dropped or not."""
    hints = Hints(columns=tuple((columns or {}).values()))
    rules = ParseRules(kind=kind, columns=columns or {})
    records = read_records(io.BytesIO(content), name, hints)
    return [each for line, record in records for each in parse_record(line, record, rules)]


def said(row):
    """The row as the texts of its turns."""
    return tuple(turn["content"] for turn in row.messages) or row.text


def texts(parsed):
    return [each.reason or said(load_row(each.id, each.row)) for each in parsed]


class Shards:
    """A build of `dataset_shards`, whose counts have been checked against its files."""

    def __init__(self, bench, changes=None, to="dataset_shards", **options):
        self.stages = bench.build(to, changes, **options)
        self.path = self.stages["dataset_shards"].path
        self.metrics = self.stages["dataset_shards"].output.metrics
        self.notices = " ".join(n for each in self.stages.values() for n in each.output.notices)
        sides = (list(read_split(self.path, side)) for side in ("train", "eval", "test"))
        self.train, self.eval, self.test = sides
        self.held = self.eval + self.test
        self.dropped = pq.read_table(self.path / "dropped.parquet").to_pylist()
        reasons = [each["reason"] for each in self.dropped]
        assert self.metrics["dropped"] == {reason: reasons.count(reason) for reason in set(reasons)}
        assert self.metrics["rows_kept"] == len(self.train) + len(self.held)
        assert self.metrics["rows_read"] == self.metrics["rows_kept"] + len(self.dropped)

    @property
    def said(self):
        return {said(row) for row in self.train}

    @property
    def fates(self):
        return {(each["file"], each["line"]): each["reason"] for each in self.dropped}

    def files(self, stage="dataset_shards"):
        """The bytes of the shards."""
        return {p.name: p.read_bytes() for p in self.stages[stage].path.glob("*-*.parquet")}

    def status(self, stage):
        return self.stages[stage].status


def refusal(bench, changes=None, to="dataset_shards", error=UsageError):
    with pytest.raises(error) as caught:
        bench.build(to, changes)
    return str(caught.value)


def pairs(rows):
    return {(row["prompt"], row["completion"]) for row in rows}


def jaccard(a, b):
    """By sets of strings, with none of the product's code."""
    x, y = ({text[i : i + 5] for i in range(max(1, len(text) - 4))} for text in (a, b))
    return len(x & y) / len(x | y)


def prose(seed, words=40):
    """A text that shares no run of words with any other."""
    rng = random.Random(seed)
    return " ".join(f"{rng.choice(FILLERS)}{rng.randrange(1000)}" for _ in range(words))
