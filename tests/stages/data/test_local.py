import errno
import gzip
import os
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import Shards, assistant, pairs, refusal, system, user
from tests.stages.data.servers import serving
from tests.tiny import topic_rows, write_jsonl

ROWS = topic_rows(100)


def test_a_folder_is_read_without_its_hidden_and_half_written_files(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:5])
    (bench.data / "[deep] é").mkdir()
    (bench.data / "[deep] é" / "b.csv.gz").write_bytes(
        gzip.compress(forms.table(ROWS[5:10]).encode())
    )
    for name in (".c.jsonl", "d.jsonl.tmp", "e.jsonl.part", ".git/f.jsonl", "~$g.xlsx", "notes.md"):
        write_jsonl(bench.data / name, ROWS[10:])
    (bench.data / "loop").symlink_to(bench.data)
    shards = Shards(bench)
    assert shards.said == pairs(ROWS[:10])
    assert "not read, because they are not conversation data: notes.md." in shards.notices


def test_a_glob_picks_files_at_any_depth(bench):
    write_jsonl(bench.data / "x" / "day-1.jsonl", ROWS[:5])
    write_jsonl(bench.data / "day-2.jsonl", ROWS[5:10])
    write_jsonl(bench.data / "other.jsonl", ROWS[10:])
    assert Shards(bench, {"data.path": "data/**/day-*.jsonl"}).said == pairs(ROWS[:10])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere", "data.path: nowhere does not exist"),
        ("data/*.csv", "matches no file"),
        ("s3://key:secret@127.0.0.1/rows", "holds a password"),
    ],
)
def test_a_path_that_gives_nothing_is_refused(bench, path, message):
    assert message in refusal(bench, {"data.path": path})


def test_max_samples_takes_a_stable_sample_that_new_rows_enter(bench):
    rows = topic_rows(400)
    write_jsonl(bench.data / "1.jsonl", rows[:200])
    before = Shards(bench, {"data.max_samples": 60})
    write_jsonl(bench.data / "2.jsonl", rows[200:])
    after = Shards(bench, {"data.max_samples": 60})
    assert len(before.said) == len(after.said) == 60
    assert after.said & pairs(rows[:200]) <= before.said
    assert 20 <= len(after.said & pairs(rows[200:])) <= 40
    assert "took a sample of 60 rows" in after.notices


def test_a_source_too_big_for_the_disk_is_refused(bench, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "Set data.max_samples" in refusal(bench)


def test_a_setting_of_another_source_is_not_ignored_in_silence(bench):
    assert "data.revision did not apply" in Shards(bench, {"data.revision": "v1"}).notices


def test_files_at_a_url_that_share_a_size_and_a_time_are_not_confused(bench):
    for name in "ab":
        rows = [row | {"completion": name} for row in ROWS[:10]]
        os.utime(write_jsonl(bench.data / f"{name}.jsonl", rows), (1, 1))
    assert len(Shards(bench, {"data.path": bench.data.as_uri()}).train) == 20


def test_a_file_on_a_server_that_gives_no_tag_goes_by_its_bytes(bench):
    content = [forms.jsonl(ROWS[:10]).encode()]
    with serving(lambda _: (200, content[-1], {})) as address:
        changes = {"data.path": f"{address}/rows.jsonl"}
        assert Shards(bench, changes).said == pairs(ROWS[:10])
        assert Shards(bench, changes).status("source_rows") == "reused"
        content.append(content[0].replace(b"fruit", b"FRUIT"))
        assert "FRUIT" in {reply for _, reply in Shards(bench, changes).said}


def dream(bench, name, rows):
    chats = [
        [system("You are mindX."), user(r["prompt"]), assistant(r["completion"])] for r in rows
    ]
    write_jsonl(bench.data / name, [{"messages": turns} for turns in chats])


@pytest.mark.parametrize(
    ("changes", "training", "evolutions"),
    [
        ({}, 60, 0),
        ({"data.include_evolutions": True}, 60, 12),
        ({"data.include_evolutions": True, "data.max_samples": 20}, 10, 10),
        ({"data.include_evolutions": True, "data.max_samples": 50}, 38, 12),
    ],
)
def test_dreams_share_max_samples_between_both_kinds(bench, changes, training, evolutions):
    dream(bench, "ltm/zed/20260101_000000_training.jsonl", ROWS[:30])
    dream(bench, "ltm/ann/20260102_000000_training.jsonl", ROWS[30:60])
    dream(bench, "ltm/ann/20260102_000000_evolutions.jsonl", ROWS[60:72])
    for name in (
        "ltm/ann/20260102_000000_patterns.jsonl",
        "stm/ann/20260102_000000_training.jsonl",
    ):
        dream(bench, name, ROWS[72:])
    shards = Shards(bench, {"data.source": "mindx_dreams", **changes})
    read = {each[1:] for each in shards.said}
    assert (len(read & pairs(ROWS[:60])), len(read - pairs(ROWS[:60]))) == (training, evolutions)
    assert read <= pairs(ROWS[:72])


def test_a_folder_without_dreams_says_what_it_should_hold(bench):
    dream(bench, "ltm/ann/notes.jsonl", ROWS)
    assert "holds no ltm/<agent>/" in refusal(bench, {"data.source": "mindx_dreams"})


def link(bench, name, target="/unmounted/exports"):
    path = bench.data / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return f"{path} is a link to {target}, which cannot be reached"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("data", "more"),
        ("data", "x/y/more.jsonl"),
        ("data", "more.csv.gz"),
        ("data", "export-2026.01"),
        ("data", "shop.example"),
        ("data/more.jsonl", "more.jsonl"),
        ("data/more/deep", "more"),
        ("data/more/*.jsonl", "more"),
        ("data/*", "x/more"),
        ("data/*/*.jsonl", "more"),
        ("data/*/*.jsonl", "x/more.jsonl"),
        ("data/*/a.jsonl", "y/a.jsonl"),
        ("data/*/deep/*.jsonl", "x/deep"),
        ("data/**", "x/more"),
        ("data/**/*.jsonl", "x/y/more"),
        ("data/**/part-*", "rows.parquet"),
    ],
)
def test_a_broken_link_that_may_have_held_rows_stops_the_run(bench, path, name):
    write_jsonl(bench.data / "x" / "a.jsonl", ROWS)
    assert link(bench, name) in refusal(bench, {"data.path": path})


@pytest.mark.parametrize("path", ["data", "data/*", "data/**/*.jsonl"])
def test_a_broken_link_that_never_held_rows_is_no_error(bench, path):
    write_jsonl(bench.data / "a.jsonl", ROWS[:10])
    for name in (".b", "b.jsonl.tmp", "b~", "run.log", "README.md", "notes.txt", "__MACOSX/b.csv"):
        link(bench, name)
    link(bench, "latest", "run-7.log")
    assert Shards(bench, {"data.path": path}).said == pairs(ROWS[:10])


def test_a_broken_link_that_the_glob_does_not_reach_is_no_error(bench):
    write_jsonl(bench.data / "day-1" / "x" / "a.jsonl", ROWS[:10])
    link(bench, "archive")
    link(bench, "day-1/b.jsonl")
    assert Shards(bench, {"data.path": "data/day-*/**/a.jsonl"}).said == pairs(ROWS[:10])


@pytest.mark.parametrize("path", ["data/more", "data/more/*.jsonl"])
def test_the_working_directory_does_not_stand_in_for_a_broken_link(bench, monkeypatch, path):
    write_jsonl(bench.folder / "elsewhere" / "data" / "more" / "a.jsonl", ROWS)
    monkeypatch.chdir(bench.folder / "elsewhere")
    assert link(bench, "more") in refusal(bench, {"data.path": path})


@pytest.mark.parametrize("path", ["data", "data/**/*.jsonl", "data/one"])
def test_links_that_lead_only_to_each_other_stop_the_run(bench, path):
    write_jsonl(bench.data / "a.jsonl", ROWS)
    link(bench, "two", "one")
    assert link(bench, "one", "two") in refusal(bench, {"data.path": path})


@pytest.mark.parametrize("path", ["data/**", "data/**/*", "data/**/*.jsonl", "data/**/**/a.jsonl"])
def test_a_glob_reads_each_file_once_despite_a_link_to_a_folder_above(bench, path):
    write_jsonl(bench.data / "x" / "a.jsonl", ROWS[:10])
    link(bench, "x/up", bench.data)
    assert Shards(bench, {"data.path": path}).metrics["rows_read"] == 10


@pytest.mark.parametrize("path", ["data", "data/*/*.jsonl", "data/**/*.jsonl"])
def test_a_folder_that_may_not_be_read_stops_the_run(bench, monkeypatch, path):
    for name in ("open", "shut"):
        write_jsonl(bench.data / name / "a.jsonl", ROWS)

    def guarded(list_folder, folder="."):
        if str(folder).endswith("shut"):
            raise PermissionError(errno.EACCES, "Permission denied", str(folder))
        return list_folder(folder)

    for name in ("listdir", "scandir"):  # A folder's mode would not stop root.
        monkeypatch.setattr(os, name, partial(guarded, getattr(os, name)))
    message = f"cannot read {bench.data / 'shut'}: Permission denied"
    assert message in refusal(bench, {"data.path": path})


@pytest.mark.parametrize("name", ["ltm/zed", "ltm/ann/20260102_000000_training.jsonl"])
def test_a_broken_link_to_dreams_stops_the_run(bench, name):
    dream(bench, "ltm/ann/20260101_000000_training.jsonl", ROWS)
    assert link(bench, name) in refusal(bench, {"data.source": "mindx_dreams"})


def test_a_broken_link_beside_the_dreams_is_no_error(bench):
    dream(bench, "ltm/ann/20260101_000000_training.jsonl", ROWS[:10])
    for name in ("stm", "ltm/a.json", "ltm/ann/old", "ltm/ann/20260101_000000_evolutions.jsonl"):
        link(bench, name)
    assert len(Shards(bench, {"data.source": "mindx_dreams"}).train) == 10
