"""Feedback from the sensor to a release, and back to its entries."""

from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from tests.pipeline.automation.ticks import Daemon
from tests.pipeline.test_warm_start import start_of
from tests.product import MORE, TRAIN, built, run_here, xtrain_json
from tests.stages.data.said import MIXED, NAME, entry, give, log_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.automation import due
from xtrain_dagster.pipeline.automation.attempt import Attempt
from xtrain_dagster.pipeline.automation.stamp import settings_stamp, watched
from xtrain_dagster.pipeline.automation.waiting import Waiting, count
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_counts

QUICK = MIXED | {"train.warm_start": True, "train.schedule.epochs": 1}
WINDOW = {"data.mix": [{"source": "feedback", "window_days": 2}]}


def corrections(rows, days_ago=0):
    return [entry(row["prompt"], row["prompt"], "x", row["completion"], days_ago) for row in rows]


def test_a_run_reads_the_feedback_that_was_there_when_it_began(bench):
    give(bench, *corrections(MORE[:3]))
    run = Run(bench.invocation(MIXED), ["source_rows"])
    give(bench, *corrections(MORE[3:5]))
    result = run.materialize(
        "source_rows", lambda stage, job: run_build(stage.build, job, Silence())
    )
    assert result.output.metrics["rows_read"] == 63
    assert bench.build("source_rows", MIXED)["source_rows"].output.metrics["rows_read"] == 65


def test_new_feedback_is_seen_and_counted_and_need_not_settle(bench):
    give(bench, *corrections(MORE[:3], days_ago=3))
    key = bench.build("source_rows", MIXED)["source_rows"].path.name
    invocation = bench.invocation(WINDOW)
    before = watched(invocation)
    give(bench, ("c1", "one", "a", "b"), ("c1", "one", "a", "c"), ("c2", "two", "a", False))
    assert watched(invocation) != before
    assert watched(invocation).settling == before.settling
    assert count(invocation.file, invocation.home, key) == Waiting(new=1, withdrawn=0)
    key = bench.build("source_rows", WINDOW)["source_rows"].path.name
    give(bench, ("c1", "one", "a", "d"))
    assert count(invocation.file, invocation.home, key) == Waiting(new=1, withdrawn=0)
    give(bench, ("c1", "one", "a", False))
    assert count(invocation.file, invocation.home, key) == Waiting(new=0, withdrawn=1)
    key = bench.build("source_rows", WINDOW)["source_rows"].path.name
    assert count(invocation.file, invocation.home, key) == Waiting(new=0, withdrawn=0)


@pytest.mark.parametrize("has_rows", [True, False])
def test_after_a_refusal_feedback_waits_and_a_changed_file_does_not(bench, monkeypatch, has_rows):
    monkeypatch.setattr(due, "rows_waiting", count)
    changes = MIXED | {"automation.min_new_rows": 3}
    key = bench.build("source_rows", changes)["source_rows"].path.name
    invocation = bench.invocation(changes)
    last = Attempt(
        run_id="refused",
        origin="automation",
        started_at=datetime.now(UTC),
        ending="refused" if has_rows else "failed",
        watched=watched(invocation),
        settings=settings_stamp(invocation),
        rows=key if has_rows else None,
        automation=invocation.recipe.automation,
    )
    give(bench, *corrections(MORE[:2]))
    assert due.waits_for_rows(invocation, last, watched(invocation))
    assert due.too_few(invocation, last).startswith("2 new ")
    give(bench, *corrections(MORE[2:3]))
    assert due.too_few(invocation, last) is None
    edited = bench.invocation(changes | {"meta.seed": 7})
    assert not due.waits_for_rows(edited, last, watched(edited))
    write_jsonl(bench.data / "mended.jsonl", MORE[3:4])
    assert not due.waits_for_rows(invocation, last, watched(invocation))


def test_check_says_when_nothing_captures(bench, capsys):
    for capture in (False, True):
        assert main(["check", str(bench.recipe(MIXED | {"serve.capture": capture}))]) == 0
        assert ("tiny captures nothing" in capsys.readouterr().err) is not capture


@pytest.mark.faults
def test_feedback_becomes_a_release_that_can_be_traced_and_made_again(bench, monkeypatch, capsys):
    write_jsonl(bench.data / "a.jsonl", TRAIN[:20])
    give(bench, *corrections(MORE[:3], days_ago=1), *corrections(MORE[3:6]))
    recipe = bench.recipe(QUICK | {"automation.min_new_rows": 2, "automation.on_new_data": True})
    daemon = Daemon(monkeypatch)
    assert daemon.run()
    assert daemon.settled() == "No new data."
    give(bench, *corrections(MORE[6:7]))
    assert daemon.sense().startswith("1 new rows are waiting")
    give(bench, *corrections(MORE[7:8]))
    assert (daemon.sense(), daemon.night()) == ("run", "run")

    outcome = run_here(recipe)
    assert outcome.stages["checkpoint"].metrics["warm_start"]["new_rows"] == 2
    release = outcome.stages["published_listing"].path
    assert pq.read_table(release / "trained_rows.parquet")["file"].to_pylist().count(NAME) == 8
    pinned = read_receipt(release).stages["source_rows"].ingredients.pinned
    assert pinned["data.mix[0]"]["feedback"].startswith("0:8:")
    (row,) = xtrain_json(capsys, "data", "why", MORE[0]["prompt"])[1]["rows"]
    assert (row["place"], row["releases"]) == (f"{NAME}:1", [1, 2])

    give(bench, ("again", MORE[0]["prompt"], MORE[0]["completion"], True))
    assert not {"checkpoint", "published_listing"} & {*built(run_here(recipe))}
    counts = feedback_counts(bench.invocation(QUICK).file, Home.from_environment(), release)
    assert counts == [("tiny", 9, 1)]

    aged = QUICK | {"data.mix": [{"source": "feedback", "window_days": 0.5}]}
    assert start_of(bench, aged) == 2
    give(bench, (MORE[1]["prompt"], MORE[1]["prompt"], "x", "mended"))
    for changes in (QUICK, aged):
        assert "rows that have since been removed" in start_of(bench, changes)

    for stored in Home.from_environment().store.glob("source_rows/*/manifest.json"):
        stored.unlink()
    assert main(["verify", str(release), "--rerun"]) == 0
    assert "exactly the same weights" in capsys.readouterr().out
    assert log_of(bench).last() == 10
