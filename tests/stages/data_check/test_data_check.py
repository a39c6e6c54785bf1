"""Exports that must stop the run before training, and growth that must not."""

import pytest

from tests.pipeline.automation.ticks import Daemon
from tests.product import MORE, ROWS, TRAIN, gated_recipe, run_here, xtrain_json
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.stages.data_check import asking

NEW = [row for row in topic_rows(400, seed=3) if row not in ROWS][:90]


def relabelled(rows, old, new):
    return [row | {"completion": new} if row["completion"] == old else row for row in rows]


def shifted(rows):
    return [row | {"completion": rows[n - 1]["completion"]} for n, row in enumerate(rows)]


def checked(bench, changes=None, **options):
    return run_here(gated_recipe(bench, changes), to="token_shards", **options)


def test_a_mislabelled_class_stops_the_run_and_is_named(released, capsys):
    write_jsonl(released.data / "week1.jsonl", MORE)
    small = [r for r in NEW if r["completion"] == "tool"][:8]
    others = [r for r in NEW if r["completion"] != "tool"]
    write_jsonl(released.data / "week2.jsonl", [*relabelled(small, "tool", "fruit"), *others])
    outcome = run_here("tiny")
    assert (outcome.exit_code, outcome.stages["checkpoint"].status) == (3, "blocked")
    assert outcome.stages["baseline_report"].status == "blocked"
    assert "week2.jsonl: release 1 disputes" in outcome.error
    assert "are labelled 'fruit' and look like 'tool'" in outcome.error
    assert "week2.jsonl:" in outcome.error.splitlines()[2]
    assert "week1" not in outcome.error
    with open_instance(released.invocation().home) as instance:
        events = [record.dagster_event for record in instance.all_logs(outcome.run_id)]
    (check,) = [
        e.event_specific_data for e in events if e and e.event_type_value[6:] == "CHECK_EVALUATION"
    ]
    assert (check.check_name, check.passed, check.blocking) == ("data_check", False, True)
    gated_recipe(released)
    assert run_here("tiny", only=["checkpoint"]).exit_code == 3
    plan = xtrain_json(capsys, "plan", "tiny")[1]["stages"]
    assert plan["checkpoint"] == {"action": "blocked", "reason": "the data looks wrong"}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (shifted(NEW), "release 1 disputes"),
        (relabelled(NEW, "tool", "Tool"), "spells the label 'tool' as 'Tool'"),
        (relabelled(NEW, "tool", "old saw"), "Has it been renamed?"),
        ([{"prompt": r["completion"], "completion": r["prompt"]} for r in NEW], "columns in order"),
        (relabelled(TRAIN, "tool", "fruit"), "relabels"),
        ([*NEW[:10], *({**row, "completion": ""} for row in NEW[10:30])], "loses 20 of 30 rows"),
    ],
    ids=["shifted", "respelt", "renamed", "swapped", "relabelled", "blank"],
)
def test_a_bad_export_is_named(released, rows, words):
    write_jsonl(released.data / "week.jsonl", rows)
    outcome = checked(released)
    assert outcome.exit_code == 3
    assert any(words in line and "week.jsonl" in line for line in outcome.error.splitlines())


@pytest.mark.parametrize(
    "rows",
    [
        NEW,
        [row for row in NEW if row["completion"] == "tool"][:25],
        [*NEW, *({"prompt": f"{row['prompt']} wet", "completion": "red"} for row in MORE[:15])],
        [*TRAIN, *NEW],
        [*NEW, *relabelled(TRAIN, "tool", "fruit")[:4]],
    ],
    ids=["more", "one class", "a new class", "sent again", "a few corrections"],
)
def test_ordinary_growth_passes_unasked(released, rows):
    write_jsonl(released.data / "week.jsonl", rows)
    assert (outcome := checked(released)).ok, outcome.error


def test_rows_that_are_gone_stop_the_run_unless_they_were_moved_or_reworded(released):
    (released.data / "rows.jsonl").unlink()
    write_jsonl(released.data / "2026" / "all.jsonl", TRAIN)
    assert checked(released, {"data.system_prompt": "warm"}).ok
    write_jsonl(released.data / "2026" / "all.jsonl", TRAIN[:35])
    assert "rows.jsonl is gone, with 65 of the 100 rows" in checked(released).error
    write_jsonl(released.data / "rows.jsonl", TRAIN[:70])
    assert "30 of the 100 rows that release 1 was trained on are gone" in checked(released).error


def test_rows_that_newer_ones_push_from_the_sample_are_not_gone(released):
    write_jsonl(released.data / "week.jsonl", [*NEW, *MORE])
    assert (outcome := checked(released, {"data.max_samples": 100})).ok, outcome.error


def test_rows_lost_on_the_way_stop_a_first_run_and_the_card_counts_those_trained_on(bench):
    rows = topic_rows(380)
    empty = [row | {"completion": ""} for row in rows[:180]]
    long = [row | {"prompt": f"{row['prompt']} " * 30} for row in rows[180:368]]
    write_jsonl(bench.data / "rows.jsonl", [*empty, *long, *rows[368:]])
    outcome = run_here(recipe := bench.recipe())
    assert outcome.exit_code == 3
    assert (
        "loses 368 of 380 rows before training (188 nothing_to_learn, 180 empty)" in outcome.error
    )
    card = run_here(recipe, accept_data=True).stages["published_listing"].path / "README.md"
    assert "Of 380 rows read, 12 were kept for training" in card.read_text()
    assert "an operator accepted the data" in card.read_text()


def test_accepting_holds_for_that_content_and_no_other(released, capsys):
    write_jsonl(released.data / "week1.jsonl", shifted(NEW[:45]))
    assert checked(released).exit_code == 3
    assert xtrain_json(capsys, "run", "tiny", "--to", "token_shards", "--accept-data")[0] == 0
    write_jsonl(released.data / "week2.jsonl", MORE)
    assert checked(released).ok
    write_jsonl(released.data / "week3.jsonl", shifted(NEW[45:]))
    error = checked(released).error
    assert ("week3" in error, "week1" in error) == (True, False)


def test_accept_data_left_in_the_launchpad_accepts_only_what_was_shown(released, monkeypatch):
    def trains():
        Daemon(monkeypatch).run({"accept_data": True})
        return len([*(released.folder / "home/store/checkpoint").iterdir()]) > 1

    write_jsonl(released.data / "week1.jsonl", shifted(NEW))
    assert [trains(), trains()] == [False, False]
    assert checked(released).exit_code == 3
    assert trains()


def test_a_label_outside_the_recipes_list_is_named(bench):
    error = checked(bench, {"data.labels": ["fruit", "animal"]}).error
    assert "whose label is not in data.labels: 'tool'" in error


def test_of_a_large_export_a_sample_is_asked(released, monkeypatch):
    monkeypatch.setattr(asking, "LABELLED_ROWS", 60)
    write_jsonl(released.data / "week.jsonl", shifted(topic_rows(1000, seed=9)))
    assert "of 60 new rows" in checked(released).error


def test_free_text_answers_that_belong_to_other_rows_are_found(bench):
    def echoes(rows):
        return [row | {"completion": " ".join(row["prompt"].split()[::-3])} for row in rows]

    write_jsonl(bench.data / "rows.jsonl", echoes(topic_rows(500, seed=1)))
    changes = {"data.eval_split": 0.2, "train.method.kind": "full", "train.optimizer.lr": 0.003}
    assert run_here(recipe := bench.recipe(changes | {"train.schedule.epochs": 5})).ok
    write_jsonl(bench.data / "week.jsonl", echoes(NEW))
    assert run_here(recipe, to="token_shards").ok
    write_jsonl(bench.data / "week.jsonl", shifted(echoes(NEW)))
    assert "week.jsonl: release 1 disputes" in run_here(recipe, to="token_shards").error
