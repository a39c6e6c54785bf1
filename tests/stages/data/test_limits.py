import gzip
import json
import subprocess
import sys

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import qa, read, texts

MIB = 1 << 20
# Reads each file with 400 MiB to spare, and prints what it was told.
READER = """
import json, resource, sys, time, pathlib, psutil, pyarrow.parquet, openpyxl
from xtrain_dagster.stages.data.rows_file import read_parsed
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.load import load_recipe
pyarrow.array([1]).take([0])
cap = psutil.Process().memory_info().data + (400 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in pathlib.Path(sys.argv[1]).iterdir():
    start, message = time.monotonic(), "it was read"
    try:
        (load_recipe if path.suffix == ".yaml" else read_parsed)(path)
    except UsageError as error:
        message = str(error)
    print(json.dumps([path.name, message, time.monotonic() - start]))
"""


def endless(opening, filler):
    """A small gzip file that unpacks to a row of 2 GiB."""
    return gzip.compress(opening) + gzip.compress(filler * (MIB // len(filler))) * 2048


def nested(depth):
    return f'{{"prompt": "q", "completion": "a", "more": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'


def aliases():
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 [x]", *lines]).encode()


LARGE, DEEP = "a row may hold 16 MiB", "JSON may nest 64 levels deep"
PAST_A_LIMIT = {
    "line.jsonl.gz": (lambda: endless(b'{"text": "', b"a"), LARGE),
    "item.json.gz": (lambda: endless(b'[{"text": "', b"a"), LARGE),
    "cell.csv.gz": (lambda: endless(b'text\n"', b"a" * 63 + b"\n"), LARGE),
    "paragraph.txt.gz": (lambda: endless(b"", b"a" * 63 + b"\n"), LARGE),
    "wide.jsonl": (lambda: forms.jsonl([qa("q", "界" * 6 * MIB)]).encode(), LARGE),
    "value.parquet": (lambda: forms.parquet([qa("q", "a" * 17 * MIB)]), LARGE),
    "deep.jsonl": (lambda: f"{nested(65)}\n{nested(65)}\n".encode(), DEEP),
    "deeper.json": (lambda: b"[" * 1_000_000, DEEP),
    "cell.csv": (lambda: b"messages\n" + b"[" * 1_000_000, DEEP),
    "large.yaml": (lambda: b"# a\n" * MIB, "a recipe may hold 1 MiB"),
    "aliases.yaml": (aliases, "1 MiB, with its aliases expanded"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's RLIMIT_DATA")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    for name, (make, _) in PAST_A_LIMIT.items():
        (tmp_path / name).write_bytes(make())
    command = [sys.executable, "-c", READER, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    told = {name: message for name, message, _ in map(json.loads, done.stdout.splitlines())}
    for name, (_, limit) in PAST_A_LIMIT.items():
        assert name in told[name]
        assert limit in told[name]


def test_input_at_a_limit_is_read():
    assert texts(read(nested(64).encode(), "a.jsonl")) == [("q", "a")]
    (parsed,) = read(json.dumps({"text": "a" * (16 * MIB - 12)}).encode(), "a.jsonl", "text")
    assert parsed.reason is None
