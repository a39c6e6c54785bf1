"""Data that is exported again and again."""

import os
import time

import pyarrow.parquet as pq
import pytest

from tests.stages.data.rig import Shards, pairs, prose, qa, refusal, said
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.files import files_under
from xtrain_dagster.pipeline.erasure.purge import purge_excluded
from xtrain_dagster.stages.data import source_parser
from xtrain_dagster.stages.data.watch import source_stamp

ROWS = topic_rows(200)
NUMBERED = [row | {"Ticket": number} for number, row in enumerate(ROWS)]
BY_TICKET = {"data.id_column": "ticket"}
REDACT = """
def redact(row):
    if "spam" not in row["prompt"]:
        return row | {"prompt": row["prompt"].replace("555-0100", "[phone]")}
"""


def stored_bytes(bench):
    """All that the store holds, with Parquet unpacked."""
    files = files_under(bench.folder / "home" / "store")
    tables = (pq.read_table(path).to_pylist() for path in files if path.suffix == ".parquet")
    return b"".join([*(path.read_bytes() for path in files), str(list(tables)).encode()])


def test_a_file_that_changes_under_its_name_and_time_is_read_again(bench):
    path = write_jsonl(bench.data / "a.jsonl", [*ROWS[:10], qa("q", "old")])
    before, stamp = path.stat(), source_stamp(bench.invocation().file)
    Shards(bench)
    assert source_stamp(bench.invocation().file) == stamp
    time.sleep(0.02)
    write_jsonl(path, [*ROWS[:10], qa("q", "new")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ("q", "new") in Shards(bench).said
    assert source_stamp(bench.invocation().file) != stamp


def test_only_new_files_are_parsed_and_duplicates_or_new_names_retrain_nothing(bench, monkeypatch):
    long_row = qa(prose(1, 8), "ok")
    write_jsonl(bench.data / "1.jsonl", [*ROWS[:20], long_row])
    changes = {"data.dedupe.minhash": True, "data.seq_len": 128, "train.schedule.epochs": 1}
    bench.build("checkpoint", changes)
    parsed, parse = [], source_parser.parse_record
    monkeypatch.setattr(source_parser, "parse_record", lambda *a: parsed.append(a[0]) or parse(*a))
    (bench.data / "1.jsonl").rename(bench.data / "1 renamed.jsonl")
    write_jsonl(bench.data / "2.jsonl", [ROWS[0], qa(prose(1, 8) + ".", "ok")])
    shards = Shards(bench, changes, "checkpoint")
    assert parsed == [1, 2]
    assert shards.metrics["dropped"] == {"exact_duplicate": 1, "near_duplicate": 1}
    assert (shards.status("token_shards"), shards.status("checkpoint")) == ("reused", "reused")


def test_a_damaged_cache_is_filled_again(bench):
    changes = {"data.dedupe.minhash": True}
    first = Shards(bench, changes, "token_shards").files("token_shards")
    for path in (bench.folder / "home" / "store" / "cache").rglob("*.arrow"):
        path.unlink()
        path.write_bytes(b"ARROW1 cut")
    stages = ("source_rows", "dataset_shards", "token_shards")
    assert Shards(bench, changes, "token_shards", force=stages).files("token_shards") == first


def test_the_newest_version_of_a_row_replaces_the_older_and_keeps_its_side(bench):
    changes = BY_TICKET | {"data.eval_split": 0.3}
    write_jsonl(bench.data / "1.jsonl", NUMBERED[:50])
    before = Shards(bench, changes)
    edits = [qa(f"edited {r['prompt']}", "x", ticket=f" {r['Ticket']}") for r in NUMBERED[:50]]
    write_jsonl(bench.data / "2.jsonl", edits)
    after = Shards(bench, changes)
    assert after.fates == {("1.jsonl", line): "superseded" for line in range(1, 51)}
    assert after.said == {(f"edited {prompt}", "x") for prompt, _ in before.said}


@pytest.mark.parametrize(
    ("keep", "answers"), [("first", {"10 euros", "12 euros"}), ("newest", {"12 euros"})]
)
def test_keep_newest_takes_another_answer_for_a_correction(bench, keep, answers):
    write_jsonl(bench.data / "1.jsonl", [qa(prose(1), "10 euros"), *ROWS[:10]])
    write_jsonl(bench.data / "2.jsonl", [qa(prose(1), "12 euros")])
    shards = Shards(bench, {"data.dedupe": {"minhash": True, "keep": keep}})
    assert {answer for prompt, answer in shards.said if prompt == prose(1)} == answers


def test_a_window_reads_only_recent_files(bench):
    old = write_jsonl(bench.data / "old.jsonl", ROWS[:10])
    new = write_jsonl(bench.data / "new.jsonl", ROWS[10:20])
    os.utime(old, (0, time.time() - 8 * 86400))
    assert Shards(bench, {"data.window_days": 7}).said == pairs(ROWS[10:20])
    os.utime(new, (0, 0))
    assert "modified in the last 7 days" in refusal(bench, {"data.window_days": 7})


def test_a_transform_runs_before_anything_is_stored_and_an_edit_to_it_rebuilds(bench):
    write_jsonl(
        bench.data / "a.jsonl", [qa("call 555-0100", "ok"), qa("spam 555-0100", "no"), *ROWS[:10]]
    )
    code, changes = bench.data.parent / "cleaning.py", {"data.transform": "cleaning:redact"}
    code.write_text(REDACT)
    shards = Shards(bench, changes)
    assert ("call [phone]", "ok") in shards.said
    assert shards.fates == {("a.jsonl", 2): "filtered"}
    assert b"555-0100" not in stored_bytes(bench)
    code.write_text(REDACT.replace("[phone]", "[PHONE]"))
    assert ("call [PHONE]", "ok") in Shards(bench, changes).said
    code.write_text(REDACT.replace('row["prompt"]:', 'row["body"]:'))
    assert "a.jsonl:1: data.transform raised KeyError: 'body'" in refusal(bench, changes)


@pytest.mark.parametrize(("weight", "taken"), [(0.5, 10), (2, 40), (9, 60)])
def test_a_mixed_source_gives_its_weight_in_rows(bench, weight, taken):
    write_jsonl(bench.data / "a.jsonl", ROWS[:20])
    general = [{"q": row["prompt"], "a": row["completion"]} for row in ROWS[19:80]]
    write_jsonl(bench.data.parent / "general.jsonl", general)
    source = {"path": "general.jsonl", "columns": {"input": "q", "output": "a"}, "weight": weight}
    shards = Shards(bench, {"data.mix": [source]})
    assert pairs(ROWS[:20]) < shards.said
    assert len(shards.train) == 20 + taken
    assert shards.fates["data.mix[0]:general.jsonl", 1] == "exact_duplicate"
    assert ("each is used once" in shards.notices) == (weight == 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_excluded_rows_are_dropped_and_an_entry_that_matches_none_is_reported(bench, encoding):
    row = Shards(bench).train[0]
    listed = f"# asked to be forgotten\r\n{row.id.upper()}  # May\r\n\r\n{'0' * 32}\r\n"
    (bench.data.parent / "forget.txt").write_bytes(listed.encode(encoding))
    shards = Shards(bench, {"data.exclude": "forget.txt"})
    assert [(each["id"], each["reason"]) for each in shards.dropped] == [(row.id, "excluded")]
    assert f"1 entries of data.exclude match no row, such as {'0' * 32}" in shards.notices


def test_a_mistyped_exclusion_is_refused(bench):
    bench.recipe()
    (bench.data.parent / "forget.txt").write_text("abc123\n")
    assert "forget.txt:1: 'abc123' is not a row id" in refusal(
        bench, {"data.exclude": "forget.txt"}
    )


@pytest.mark.parametrize("by", ["id", "ticket"])
def test_a_purge_erases_excluded_rows_and_keeps_the_work_on_the_others(bench, by):
    write_jsonl(bench.data / "a.jsonl", [qa("my secret", "ok", ticket="T-1"), *NUMBERED[:20]])
    changes = BY_TICKET | {"data.dedupe.minhash": True}
    (secret,) = (r for r in Shards(bench, changes, "token_shards").train if "my secret" in said(r))
    (bench.data.parent / "forget.txt").write_text(secret.id if by == "id" else "T-1")
    changes |= {"data.exclude": "forget.txt"}
    Shards(bench, changes, "token_shards")
    invocation = bench.invocation(changes)

    assert purge_excluded(invocation.home, [invocation.file], dry_run=True).rows == 1
    assert b"my secret" in stored_bytes(bench)
    purge_excluded(invocation.home, [invocation.file])
    assert b"my secret" not in stored_bytes(bench)
    for cache in ("tokens", "signatures"):
        (segment,) = invocation.store.root.glob(f"cache/{cache}/*/*.arrow")
        assert secret.id.encode() not in segment.read_bytes()
    assert len(list(invocation.store.root.glob("token_shards/*"))) == 1
    assert {each.status for each in bench.build("token_shards", changes).values()} == {"reused"}
    assert purge_excluded(invocation.home, [invocation.file]).paths == ()
