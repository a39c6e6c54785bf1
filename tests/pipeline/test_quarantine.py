"""`data.quarantine`: a bad export is set aside, and the rest goes on."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.pipeline.automation.ticks import Daemon
from tests.product import GATED, MORE, ROWS, TRAIN, built, gated_recipe, run_here, xtrain_json
from tests.stages.data.said import MIXED, NAME, give
from tests.stages.generate.writing import Writing, topic_of, unanswered
from tests.teacher import endpoint
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.cli.main import main
from xtrain_dagster.core.stage import run_build
from xtrain_dagster.pipeline import quarantine
from xtrain_dagster.pipeline.automation.waiting import count
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.plan import plan
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.data.shards import read_groups
from xtrain_dagster.stages.data.trace import trace_rows

ON = {"data.quarantine": True}
NEW = [row for row in topic_rows(400, seed=3) if row not in ROWS][:90]
RESPELT = [row | {"completion": row["completion"].title()} for row in NEW[:24]]
RELABELLED = [row | {"completion": "fruit"} for row in TRAIN if row["completion"] == "tool"]


class Checked:
    """The data stages and their check, without Dagster."""

    def __init__(self, bench, changes=ON, to="token_shards", **options):
        self.invocation = bench.invocation(GATED | changes, **options)
        self.run = run = Run(self.invocation, STAGES.with_checks([to]))
        self.results = {
            stage.name: run.materialize(
                stage.name, lambda each, job: run_build(each.build, job, bench.transcript)
            )
            for stage in run.lineage([to])
            if not stage.internal
        }
        self.out = {each.file: each.rows for each in run.quarantined}

    @property
    def objection(self):
        return self.run.gates.consent.data_objection(self.run.entries["data_check"])

    @property
    def kept(self):
        shards = self.results["dataset_shards"].path
        rows = [r for group in read_groups(shards, "train") for r in group["row"].to_pylist()]
        return {tuple(turn["content"] for turn in json.loads(row)["messages"]) for row in rows}


def pairs(*groups):
    return {(row["prompt"], row["completion"]) for rows in groups for row in rows}


@pytest.fixture
def unasked(monkeypatch):
    """For faults that are found by counting: asking the live model takes most of a check's time."""
    monkeypatch.setattr("xtrain_dagster.stages.data_check.build.disputed_rows", lambda *_: ())


def test_what_is_set_aside_is_content_and_not_a_name(released, unasked):
    write_jsonl(released.data / "week1.jsonl", MORE)
    write_jsonl(released.data / "week2.jsonl", RESPELT)
    first = Checked(released)
    assert (first.out, first.objection) == ({"week2.jsonl": 24}, None)
    assert first.kept == pairs(TRAIN, MORE)
    assert {result.status for result in first.results.values()} == {"built"}
    dropped = pq.read_table(first.results["dataset_shards"].path / "dropped.parquet").to_pylist()
    assert [(row["file"], row["line"], row["reason"]) for row in dropped] == [
        ("week2.jsonl", line, "quarantined") for line in range(1, 25)
    ]
    home = first.invocation.home
    (why,) = trace_rows(home, "tiny", RESPELT[0]["prompt"])
    assert (why.reason, why.place) == ("quarantined", "week2.jsonl:1")
    assert "spells the label" in why.detail
    assert "xtrain run tiny --accept-data" in why.detail
    live = first.invocation.registry.snapshot().live
    assert count(first.invocation.file, home, live.entries["source_rows"]).new == len(MORE)
    assert RESPELT[0]["prompt"] not in (home.recipes / "tiny" / "quarantine.json").read_text()

    collect_garbage(home, {}, 0, dry_run=False)
    (released.data / "week2.jsonl").rename(released.data / "copy.jsonl")
    write_jsonl(released.data / "grown.jsonl", [*RESPELT[::-1], *NEW[30:40]])
    moved = Checked(released)
    assert moved.out == {"copy.jsonl": 24, "grown.jsonl": 24}
    assert {each.since for each in moved.run.quarantined} == {first.run.quarantined[0].since}
    assert moved.kept == pairs(TRAIN, MORE, NEW[30:40])

    (released.data / "copy.jsonl").unlink()
    write_jsonl(released.data / "grown.jsonl", [*RESPELT[:2], *NEW[30:40]])
    overlapping = Checked(released)
    assert overlapping.out == {"grown.jsonl": 2}
    assert overlapping.kept == pairs(TRAIN, MORE, NEW[30:40])

    write_jsonl(released.data / "week2.jsonl", [*NEW[:23], RESPELT[23]])
    (released.data / "grown.jsonl").unlink()
    mended = Checked(released)
    assert (mended.out, mended.objection) == ({}, None)
    assert mended.kept == pairs(TRAIN, MORE, NEW[:23], RESPELT[23:])
    assert not [*(home.recipes / "tiny" / "quarantine").iterdir()]


def test_the_worst_file_goes_first_and_is_found_again_if_its_hashes_are_lost(released, unasked):
    fix = [row | {"completion": "tool"} for row in TRAIN if row["completion"] == "fruit"][:1]
    write_jsonl(released.data / "week1.jsonl", [*MORE, *fix])
    write_jsonl(released.data / "week2.jsonl", RELABELLED[:14])
    first = Checked(released)
    assert (first.out, first.objection) == ({"week2.jsonl": 14}, None)
    shutil.rmtree(first.invocation.home.recipes / "tiny" / "quarantine")
    write_jsonl(released.data / "week3.jsonl", NEW[:5])
    assert Checked(released).run.quarantined == first.run.quarantined


def test_overwritten_rows_stay_as_the_live_release_had_them_or_else_the_run_stops(
    released, unasked
):
    wrong = {row["prompt"]: row for row in RELABELLED[:14]}
    write_jsonl(released.data / "rows.jsonl", [wrong.get(row["prompt"], row) for row in TRAIN])
    checked = Checked(released)
    assert (checked.out, checked.objection) == ({"rows.jsonl": 14}, None)
    assert checked.kept == pairs(TRAIN)
    assert "14 rows stay as release 1 had them" in checked.run.quarantined[0].reason
    key = checked.invocation.registry.snapshot().live.entries["source_rows"]
    shutil.rmtree(checked.invocation.home.store / "source_rows" / key)
    stopped = Checked(released)
    assert (stopped.out, "relabels 14 rows" in stopped.objection) == ({}, True)


@pytest.mark.parametrize("change", [{"data.max_samples": 100}, {"data.system_prompt": "red"}])
def test_a_grown_file_keeps_its_old_rows_whatever_the_settings(released, unasked, change):
    respelt = [row | {"completion": row["completion"].title()} for row in NEW]
    write_jsonl(released.data / "rows.jsonl", [*TRAIN, *respelt])
    checked = Checked(released, ON | change)
    assert (checked.out, checked.objection) == ({"rows.jsonl": 90}, None)
    assert {turns[-2:] for turns in checked.kept} == pairs(TRAIN)


def test_a_passing_error_of_the_transform_keeps_a_file_out_for_one_run(bench, monkeypatch):
    code = (
        "import os\ndef f(row):\n    assert row['prompt'] != os.environ['DOWN']\n    return row\n"
    )
    write_jsonl(bench.data / "rows.jsonl", TRAIN)
    (bench.data.parent / "flaky.py").write_text(code)
    write_jsonl(bench.data / "week1.jsonl", MORE)
    for down, out in ((MORE[0]["prompt"], {"week1.jsonl": None}), ("", {})):
        monkeypatch.setenv("DOWN", down)
        assert Checked(bench, ON | {"data.transform": "flaky:f"}, to="source_rows").out == out


def test_of_a_grown_file_only_the_new_rows_go_and_the_earlier_versions_count_again(
    released, unasked
):
    named = [row | {"id": row["prompt"]} for row in [*TRAIN, *RELABELLED]]
    write_jsonl(released.data / "rows.jsonl", named)
    invocation = released.invocation()
    key = invocation.registry.snapshot().live.entries["source_rows"]
    shutil.rmtree(invocation.home.store / "source_rows" / key)  # as erasure does
    checked = Checked(released, ON | {"data.id_column": "id"})
    assert (checked.out, checked.objection) == ({"rows.jsonl": len(RELABELLED)}, None)
    assert checked.kept == pairs(TRAIN)


def test_of_feedback_only_the_bad_entries_go_and_later_ones_are_judged_by_themselves(
    released, unasked
):
    def corrections(rows):
        return [(row["prompt"], row["prompt"], "red", row["completion"]) for row in rows]

    other = {"tool": "fruit", "fruit": "animal", "animal": "tool"}
    wrong = [row | {"completion": other[row["completion"]]} for row in NEW[:60]]
    changes = ON | MIXED | {"data.labels": "auto"}
    # The flood begins by taking back five good corrections.
    again = [(f"again {name}", *rest) for name, *rest in corrections(wrong[20:27])]
    give(released, *corrections([*MORE, *NEW[:5], *wrong[:30]]), *again[:6])
    give(released, *corrections(wrong[30:]))
    flooded = Checked(released, changes)
    assert (flooded.out, flooded.objection) == ({NAME: 66}, None)
    assert flooded.kept == pairs(TRAIN, MORE, NEW[:5])
    give(released, again[6], *corrections(NEW[50:]))
    mended = Checked(released, changes)
    assert (mended.out, mended.objection) == ({NAME: 57}, None)
    assert mended.kept == pairs(TRAIN, MORE, NEW[:5], NEW[50:])
    accepted = Checked(released, changes, accept_data=True)
    assert (accepted.out, accepted.objection) == ({}, None)
    assert accepted.kept == pairs(TRAIN, MORE, wrong[:50], NEW[50:])


def test_a_teacher_is_not_asked_about_a_file_that_is_set_aside(bench):
    asked = [{"prompt": row["prompt"], "label": ""} for row in TRAIN[:12]]
    write_jsonl(bench.data / "rows.jsonl", asked)
    renamed = [{"prompt": row["prompt"], "labels_": row["completion"]} for row in MORE]
    write_jsonl(bench.data / "renamed.jsonl", renamed)
    mostly = write_jsonl(bench.data / "mostly.jsonl", unanswered(NEW[:2]))
    mostly.write_text(mostly.read_text() + "{broken\n" * 3)
    with endpoint(topic_of) as server:
        writing = Writing(bench, server)
        changes = writing.changes(ON | {"data.columns": {"output": "label"}})
        checked = Checked(bench, changes, to="source_rows")
    assert checked.out == {"renamed.jsonl": None, "mostly.jsonl": 5}
    assert writing.asked == sorted(row["prompt"] for row in asked)


def test_accepting_lets_in_only_what_has_been_seen(released, unasked):
    write_jsonl(released.data / "rows.jsonl", [*TRAIN, *RESPELT])
    (released.data / "cut.jsonl.gz").write_bytes(gzip.compress(b"{}\n" * 999)[:20])
    left_over = {"accept_data": True, "remembered": True}
    for options in (left_over, left_over, {}):
        assert Checked(released, **options).out == {"cut.jsonl.gz": None, "rows.jsonl": 24}
    write_jsonl(released.data / "rows.jsonl", [*TRAIN, *RESPELT, *MORE])
    write_jsonl(released.data / "later.jsonl", RELABELLED)
    for options in ({"accept_data": True}, {}):
        checked = Checked(released, **options)
        assert checked.out == {"cut.jsonl.gz": None, "later.jsonl": len(RELABELLED)}
        assert (checked.kept, checked.objection) == (pairs(TRAIN, RESPELT, MORE), None)
        assert checked.run.entries["data_check"].metrics["findings"]
    assert "--accept-data cannot let in" in checked.run.quarantined[0].way_out


def test_accepting_what_stopped_the_run_lets_in_nothing_that_is_set_aside(released, unasked):
    write_jsonl(released.data / "week2.jsonl", RESPELT)
    write_jsonl(released.data / "rows.jsonl", TRAIN[:70])
    assert "What is set aside stays out." in Checked(released).objection
    for out in ({"week2.jsonl": 24}, {}):
        accepted = Checked(released, accept_data=True)
        assert (accepted.out, accepted.objection) == (out, None)


def test_files_that_cannot_be_read_are_set_aside_even_in_a_first_run(bench):
    good = write_jsonl(bench.data / "rows.jsonl", TRAIN)
    (bench.data / "quote.csv").write_text('prompt,completion\n"never closes,tool\nsaw,tool\n')
    (bench.data / "columns.csv").write_text("when,amount\n1,2\n3,4\n")
    (bench.data / "cut.jsonl.gz").write_bytes(gzip.compress(good.read_bytes())[:200])
    (bench.data / "empty.jsonl").write_text("")
    mostly = write_jsonl(bench.data / "mostly.jsonl", MORE[:2])
    mostly.write_text(mostly.read_text() + "{broken\n" * 3)
    few = write_jsonl(bench.data / "few.jsonl", NEW)
    few.write_text(few.read_text() + "{broken\n")
    checked = Checked(bench, to="source_rows")
    assert checked.out == {
        "columns.csv": None,
        "cut.jsonl.gz": None,
        "empty.jsonl": 0,
        "quote.csv": None,
        "mostly.jsonl": 5,
    }
    assert checked.results["source_rows"].output.metrics["rows_kept"] == len(TRAIN) + len(NEW)
    reasons = {each.file: each.reason for each in checked.run.quarantined}
    assert reasons["quote.csv"].startswith("quote.csv:2: ")
    assert "mostly.jsonl:3: not valid JSON" in reasons["mostly.jsonl"]
    (bench.data / "quote.csv").write_text('prompt,completion\n"now closes",tool\n')
    assert "quote.csv" not in Checked(bench, to="source_rows").out
    for name in ("rows.jsonl", "few.jsonl", "mostly.jsonl", "quote.csv"):
        (bench.data / name).unlink()
    with pytest.raises(UsageError, match=r"cut\.jsonl\.gz: cannot be read"):
        Checked(bench, to="source_rows")


def test_what_no_new_rows_explain_still_stops_the_run(released, unasked):
    rows = released.data / "rows.jsonl"
    write_jsonl(rows, [row | {"completion": row["completion"].title()} for row in TRAIN])
    nothing_left = Checked(released)
    assert (nothing_left.out, "rows.jsonl" in nothing_left.objection) == ({}, True)
    again = Run(nothing_left.invocation, ["checkpoint"])
    assert plan(again, "checkpoint")["checkpoint"].action == "blocked"
    write_jsonl(released.data / "week1.jsonl", MORE)
    rows.write_bytes(b"\x1f\x8b cut short")
    with pytest.raises(UsageError, match=r"rows\.jsonl: cannot be read"):
        Checked(released)
    rows.unlink()
    assert "rows.jsonl is gone" in Checked(released).objection


def test_faults_that_show_one_after_another_are_all_set_aside_in_one_run(
    released, unasked, monkeypatch
):
    rows = [row for row in topic_rows(1200, seed=5) if row not in ROWS]
    tools = [row for row in rows if row["completion"] == "tool"]
    others = [row | {"completion": row["completion"].title()} for row in rows if row not in tools]
    # Beside the respelt rows, the tools are no great share.
    write_jsonl(released.data / "a.jsonl", others[:330])
    write_jsonl(released.data / "b.jsonl", tools[:300])
    monkeypatch.setattr(quarantine, "CAREFUL_ROUNDS", 0)
    assert Checked(released).out == {"a.jsonl": 330, "b.jsonl": 300}


def test_a_file_whose_rows_a_later_stage_refuses_is_set_aside(released, unasked):
    thinking = [row | {"completion": f"<think>hm</think>{row['completion']}"} for row in NEW[:3]]
    write_jsonl(released.data / "thinks.jsonl", thinking)
    write_jsonl(released.data / "week1.jsonl", MORE)
    swapped = [{"prompt": f"red {n}", "completion": f"{'red ' * 30}{n}"} for n in range(150)]
    write_jsonl(released.data / "swapped.jsonl", swapped)
    checked = Checked(released, ON | {"data.labels": "auto"})
    assert (checked.out, checked.objection) == ({"swapped.jsonl": 150, "thinks.jsonl": 3}, None)


def test_listing_its_label_mends_a_file(bench):
    write_jsonl(bench.data / "rows.jsonl", TRAIN)
    write_jsonl(bench.data / "odd.jsonl", [row | {"completion": "red"} for row in NEW[:6]])
    write_jsonl(bench.data.parent / "test.jsonl", MORE)
    labels = sorted({row["completion"] for row in TRAIN})
    refused = Checked(bench, {"data.labels": labels})
    assert "odd.jsonl" in refused.objection
    planned = Run(bench.invocation(GATED | ON | {"data.labels": labels}), ["checkpoint"])
    assert "odd.jsonl" in plan(planned, "checkpoint")["source_rows"].reason
    assert not (refused.invocation.home.recipes / "tiny" / "quarantine.json").exists()
    assert Checked(bench, ON | {"data.labels": labels}).out == {"odd.jsonl": 6}
    assert Checked(bench, ON | {"data.labels": [*labels, "red"]}).out == {}


@pytest.mark.faults
def test_one_bad_export_does_not_hold_up_the_good_ones(released, webhook, monkeypatch, capsys):
    changes = ON | {"automation.webhook_env": "HOOK", "automation.settle_seconds": 1}
    gated_recipe(released, changes)
    shifted = [row | {"completion": NEW[n - 1]["completion"]} for n, row in enumerate(NEW)]
    write_jsonl(released.data / "week1.jsonl", shifted)
    outcome = run_here("tiny")
    assert not {"checkpoint", "published_listing"} & set(built(outcome))
    assert [(each.file, each.rows) for each in outcome.quarantined] == [("week1.jsonl", 90)]
    (told,) = webhook.texts
    assert "week1.jsonl: release 1 disputes" in told
    assert "xtrain run tiny --accept-data" in told

    daemon = Daemon(monkeypatch)
    assert daemon.settled() == "No new data."
    write_jsonl(released.data / "week2.jsonl", MORE)
    assert (daemon.settled(), daemon.run()) == ("run", True)
    assert len(webhook.texts) == 2
    assert "release 2 is live" in webhook.texts[1]
    assert "Still set aside: week1.jsonl (90 rows)." in webhook.texts[1]
    assert daemon.settled() == "No new data."
    assert built(run_here("tiny")) == []
    (status,) = xtrain_json(capsys, "status", "tiny")[1]["recipes"]
    assert [(each["file"], each["rows"]) for each in status["quarantined"]] == [("week1.jsonl", 90)]
    assert status["rows_waiting"] == 0
    assert "week1.jsonl: release 2 disputes" in Checked(released, {}).objection


@pytest.mark.slow
def test_a_release_proves_what_it_left_out_and_its_card_says_what_was_let_in(released, capsys):
    gated_recipe(released, ON)
    write_jsonl(released.data / "rows.jsonl", [*TRAIN, *RESPELT[:12]])
    write_jsonl(released.data / "week1.jsonl", MORE)
    (released.data / "cut.jsonl.gz").write_bytes(b"\x1f\x8b cut short")
    assert [each.file for each in run_here("tiny", to="source_rows").quarantined] == [
        "cut.jsonl.gz"
    ]
    code, printed = xtrain_json(capsys, "run", "tiny")
    assert (code, len(printed["quarantined"])) == (0, 2), printed["error"]
    release = printed["stages"]["published_listing"]["path"]
    assert xtrain_json(capsys, "plan", "tiny")[1]["quarantined"] == printed["quarantined"]
    read = read_receipt(Path(release)).stages["source_rows"]
    rows, cut = (hash_file(released.data / name) for name in ("rows.jsonl", "cut.jsonl.gz"))
    (left_out,) = read.metrics["quarantined"]
    assert (left_out["digest"], left_out["lines"]) == (rows, ["101-112"])
    assert read.ingredients.pinned["the files in quarantine"] == [cut]
    record = released.folder / "home" / "recipes" / "tiny" / "quarantine.json"
    record.rename("record.json")
    code, printed = xtrain_json(capsys, "verify", release, "--rerun")
    assert (code, printed["rerun"]["stages"]["source_rows"]) == (0, "same"), printed
    (released.folder / "record.json").rename(record)
    main(["run", "tiny"])
    last = capsys.readouterr().out.strip().splitlines()[-2:]
    assert all(line.startswith("Set aside since") for line in last), last
    outcome = run_here("tiny", accept_data=True)
    assert "published_listing" in built(outcome)
    card = (outcome.stages["published_listing"].path / "README.md").read_text()
    assert "an operator accepted the data" in card
    assert built(run_here("tiny")) == []
