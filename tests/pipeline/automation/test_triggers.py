import os
import sys
import time

import pytest

from tests.pipeline.automation.ticks import Daemon
from tests.product import (
    GATED,
    MORE,
    TRAIN,
    built,
    gated_recipe,
    run_here,
    xtrain_json,
)
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.alert_texts import tell_ending
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.stamp import watched
from xtrain_dagster.resources.launcher import InProcessLauncher


@pytest.fixture
def daemon(released, monkeypatch):
    """With release 1 made from the data as it lies now."""
    built(run_here("tiny"))
    return Daemon(monkeypatch)


def test_the_sensor_folds_a_burst_into_one_run_and_misses_nothing(released, daemon):
    assert daemon.sense() == "No new data."
    write_jsonl(released.data / "again.jsonl.part", TRAIN[:5])
    assert daemon.settled() == "No new data."
    os.rename(released.data / "again.jsonl.part", released.data / "again.jsonl")
    assert "settle" in daemon.sense()
    write_jsonl(released.data / "burst.jsonl", TRAIN[5:9])
    assert "settle" in daemon.sense()
    with Attempts(Home.from_environment(), "tiny").lock():
        assert "current run" in daemon.sense()
    assert daemon.sense() == "run"

    class DataLands(InProcessLauncher):
        def run(self, context, work, reporter):
            write_jsonl(released.data / "during.jsonl", TRAIN[9:12])
            return super().run(context, work, reporter)

    daemon.launcher = DataLands()
    assert daemon.run()
    daemon.cursors.clear()  # as after a daemon that lost its state
    assert daemon.settled() == "run"


def test_the_schedule_runs_only_what_has_changed(released, daemon):
    assert daemon.night().startswith("Nothing has changed since run ")
    gated_recipe(released, {"automation.cron": "5 4 * * *"})
    assert daemon.night().startswith("Nothing has changed")
    gated_recipe(released, {"serve.port": 9001})
    assert daemon.night() == "run"
    assert daemon.settled() == "No new data."
    gated_recipe(released)
    write_jsonl(released.folder / "recipes" / "test.jsonl", MORE)
    assert daemon.night() == "run"


def test_a_refusal_is_told_and_not_repeated_until_something_changes(released, daemon, webhook):
    told = {"automation": {"webhook_env": "HOOK", "heartbeat_env": "BEAT"}}
    gated_recipe(released, told | {"train.schedule.max_steps": 1})
    assert not daemon.run()
    assert "refused by the gate" in daemon.settled()
    assert "refused by the gate" in daemon.night()
    assert daemon.sense("caretaker") == "No run needs following up."
    (text,) = webhook.texts
    assert text.startswith("tiny: The gate at eval_report refused these weights")
    assert "for the live release (release 1)" in text.splitlines()[2]
    assert "<http://127.0.0.1:3000/runs/" in text
    assert webhook.beats == 3
    gated_recipe(released, {**told, "eval.regression.release_threshold_pct": -90})
    assert daemon.settled() == "run"


@pytest.mark.parametrize(("fault", "runs"), [(ConnectionResetError, 3), (ZeroDivisionError, 1)])
def test_only_a_transient_fault_is_tried_again(bench, monkeypatch, webhook, fault, runs):
    class Failing(InProcessLauncher):
        def run(self, context, work, reporter):
            raise fault("<!channel>")

    bench.recipe({"automation": {"retry_seconds": [0, 0], "webhook_env": "HOOK"}})
    daemon = Daemon(monkeypatch, Failing())
    for attempt in range(1, runs + 1):
        assert not daemon.run()
        assert (daemon.sense("caretaker") == "run") == (attempt < runs)
        assert daemon.settled().endswith("which failed.")
    assert len(webhook.texts) == min(runs, 2), "the first try and the last"
    assert all("&lt;!channel&gt;" in text for text in webhook.texts)
    assert (daemon.night() == "run") == (runs > 1)


def test_a_retry_waits_its_turn(bench, monkeypatch, capsys):
    class Offline(InProcessLauncher):
        def run(self, context, work, reporter):
            raise TimeoutError

    bench.recipe()
    daemon = Daemon(monkeypatch, Offline())
    daemon.run()
    assert daemon.sense("caretaker") != "run"
    (status,) = xtrain_json(capsys, "status")[1]["recipes"]
    assert status["follow_up_at"] > status["last_run"]["started_at"]


def test_the_sensor_waits_for_enough_new_rows_but_not_with_a_removed_one(released, daemon, capsys):
    gated_recipe(released, {"automation.min_new_rows": 10})
    write_jsonl(released.data / "few.jsonl", MORE[:6] + MORE[:6] + TRAIN[:20])
    assert daemon.settled() == "6 new rows are waiting. automation.min_new_rows is 10."
    (status,) = xtrain_json(capsys, "status")[1]["recipes"]
    assert (status["live_release"], status["rows_waiting"], status["next_tick"]) == (1, 6, None)
    write_jsonl(released.data / "few.jsonl", MORE[:10])
    assert daemon.settled() == "run"
    write_jsonl(released.data / "few.jsonl", MORE[:1])
    write_jsonl(released.data / "rows.jsonl", TRAIN[1:])
    assert daemon.settled() == "run"


def test_the_sensor_follows_a_parent_recipes_releases(released, daemon):
    released.recipe({"model.name": "release:tiny", "train.schedule.max_steps": 1}, name="child")
    built(run_here("child"))
    assert daemon.settled("child_on_new_data") == "No new data."
    built(
        run_here("tiny", overrides={"meta.seed": 1, "eval.regression.release_threshold_pct": -90})
    )
    assert daemon.settled("child_on_new_data") == "run"


def test_an_idle_tick_over_ten_thousand_files_opens_none(released, daemon):
    for number in range(10_000):
        (released.data / f"{number}.jsonl").touch()
    attempts = Attempts(Home.from_environment(), "tiny")
    seen = {"watched": watched(released.invocation(GATED))}  # as after a run that had read them
    attempts.write(attempts.last(whole=True).model_copy(update=seen), whole=True)
    opened, listening = [], [True]

    def note(event, arguments):
        if listening and event == "open" and str(arguments[0]).startswith(str(released.data)):
            opened.append(arguments[0])

    sys.addaudithook(note)
    try:
        assert daemon.settled() == "No new data."
        (released.data / "0.jsonl").read_bytes()
    finally:
        listening.clear()
    assert [str(path) for path in opened] == [str(released.data / "0.jsonl")]


def test_silence_and_a_broken_recipe_are_told_once_even_if_the_webhook_was_down(
    released, monkeypatch, webhook
):
    hours = 0.2 / 3600
    recipe = gated_recipe(
        released, {"automation": {"webhook_env": "HOOK", "stale_after_hours": hours}}
    )
    daemon, webhook.status = Daemon(monkeypatch), 503
    time.sleep(0.2)
    daemon.sense("caretaker")
    gated_recipe(released, {"automation": {"webhook_env": "HOOK", "stale_after_hours": 1}})
    built(run_here("tiny"))
    recipe.write_text("model: [")
    webhook.status = 200
    daemon.settled("caretaker")
    assert [text.split()[1:4] for text in webhook.texts] == [
        ["no", "release", "for"],
        ["the", "recipe", "cannot"],
    ]
    files = [path for path in (released.folder / "home").rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cret" in path.read_bytes()]


def test_a_release_is_told_with_its_scores(released, webhook, monkeypatch):
    monkeypatch.setenv("XTRAIN_URL", "https://dagster.example/")
    outcome = run_here("tiny", overrides={"serve.port": 9001, "automation.webhook_env": "HOOK"})
    score = outcome.stages["eval_report"].metrics["tasks"]["topics"]["score"]
    assert webhook.texts == [
        f"tiny: release 2 is live.\ntopics: {score:.1f}\nIt has the weights of release 1.\n"
        f"<https://dagster.example/runs/{outcome.run_id}|Open in Dagster>"
    ]
    run_here("tiny", overrides={"automation.webhook_env": "HOOK"})
    assert "release 2 is still live" in webhook.texts[1]


def test_sending_after_a_rollback_names_the_release_that_is_live(released, webhook):
    hook, home = {"automation.webhook_env": "HOOK"}, Home.from_environment()
    run_here("tiny", overrides=hook | {"serve.port": 9001})
    attempt = Attempts(home, "tiny").last(whole=False)
    tell_ending(home, "tiny", attempt.model_copy(update={"live": 1}), print)
    assert [text.partition(".")[0] for text in webhook.texts] == [
        "tiny: release 2 is live",
        "tiny: release 1 is live",
    ]
