from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.drift import CASES, simulate
from tests.captured import capture, captured
from tests.pipeline.automation.ticks import Daemon
from tests.product import gated_recipe, run_here, xtrain_json
from tests.tiny import TOPICS
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.pipeline.automation.traffic_alerts import TrafficWatch
from xtrain_dagster.pipeline.drift.drift import of_confidence, of_labels
from xtrain_dagster.pipeline.drift.measures import ExpectedShares, HeldOut
from xtrain_dagster.pipeline.drift.reference import Marks, expected_shares, training_rows
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog
from xtrain_dagster.traffic.losses import note_loss

CAPTURING = {"serve.capture": True, "automation.webhook_env": "HOOK"}


def test_steady_traffic_seldom_raises_an_alarm_and_a_real_shift_soon_does():
    for figures in simulate(CASES["15 labels"], years=50, shifts=9).values():
        assert figures["years_with_a_false_alarm"] <= 0.02
        assert figures["median_requests_until_seen"] <= 400


def test_a_difference_must_be_both_large_and_sure():
    halves = ExpectedShares({"a": 0.5, "b": 0.5}, rows=100_000)
    assert of_labels(["a"] * 99, halves).state == "too few"
    assert of_labels(["a", "a", "a", "b", "b"] * 400, halves).state == "steady"
    skewed = ["a", "a", "a", "a", "b"] * 100
    assert "'a' from 50.0% to 80.0%" in of_labels(skewed, halves).text
    assert of_labels(skewed, ExpectedShares(halves.shares, rows=10)).state == "steady"
    assert of_labels(skewed, ExpectedShares(halves.shares, 100_000, slack=0.3)).state == "steady"


def test_answers_with_a_label_that_has_no_expected_share_are_told_of():
    found = of_labels((["new"] * 8 + ["a", "b"]) * 200, ExpectedShares({"a": 0.5, "b": 0.5}, 1000))
    assert (found.left_out, found.prompts) == (1600, 400)
    assert found.text.startswith("1,600 of the last 2,000 distinct prompts got a label that only")


def test_confidence_that_only_slips_under_a_threshold_has_not_fallen():
    held_out = HeldOut(500, {0.9: 0.0})
    assert of_confidence([0.89] * 400, held_out).state == "steady"
    assert of_confidence([0.99, 0.99, 0.99, 0.6] * 100, held_out).fall.share == 0.25


def test_a_label_that_the_model_favours_is_expected_more_often():
    marks = Marks(wanted=Counter(a=50, b=50), given=Counter(a=70, b=30), right=Counter(a=50, b=30))
    # All of 10% and 40% of the other 90%.
    assert expected_shares({"a": 100, "b": 900}, marks).shares["a"] == pytest.approx(0.46)


def test_feedback_does_not_count_among_the_training_shares(tmp_path):
    rows = [
        ("x.csv", " a"),
        ("feedback.csv", "b"),
        ("x.csv", "<think>\n\n</think>\n\na"),
        ("feedback", "b"),
        ("data.mix[0]:feedback", "c"),
    ]
    table = {"file": [f for f, _ in rows], "answer": [fingerprint(a.strip()) for _, a in rows]}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    found = training_rows(tmp_path / "rows.parquet", Answering(labels=("a", "b", "c", "d")))
    assert dict(found) == {"a": 2, "b": 1, "d": 0}


@pytest.mark.faults
def test_status_and_the_caretaker_tell_of_drift_once_until_it_has_passed(released, webhook, capsys):
    path = gated_recipe(released, CAPTURING | {"data.labels": "auto"})
    assert run_here(path).ok
    home, topics, asked = Home.from_environment(), [*TOPICS], iter(range(10**6))

    def after(count, answer, confidence, prompt=None, release=2):
        captured(
            capture(
                prompt or f"q{n}", answer or topics[n % 3], confidence=confidence, release=release
            )
            for n, _ in zip(asked, range(count), strict=False)
        )
        webhook.texts.clear()
        TrafficWatch().look(home, [load_recipe(path)], print)
        return [text.split("\n")[1].split()[:3] for text in webhook.texts]

    captured(capture(f"release 1's {n}", confidence=0.1) for n in range(200))
    assert after(500, "tool", 0.3, "health check") == []
    main(["status"])
    assert "too few distinct prompts to tell drift: 1," in capsys.readouterr().out
    assert after(300, None, 0.999) == []
    assert after(400, None, 0.3) == [["Confidence", "has", "fallen:"]]
    assert after(400, "tool", 0.3) == [["The", "labels'", "shares"]]
    assert "xtrain review tiny" in webhook.texts[0]
    assert after(10, "tool", 0.3) == []
    traffic = xtrain_json(capsys, "status")[1]["recipes"][0]["traffic"]
    assert traffic["captured"] == 1810
    assert traffic["drift"]["confidence"]["fall"]["share"] == 1
    assert traffic["drift"]["labels"]["moved"][0]["label"] == "tool"
    assert after(2000, None, 0.999) == []
    assert after(400, None, 0.3) == [["Confidence", "has", "fallen:"]]
    assert after(400, "tool", 0.999) == [["The", "labels'", "shares"]]
    assert "feedback does not count" in webhook.texts[0]

    more = {"data.system_prompt": "sort", "data.labels": "auto"}
    assert run_here(gated_recipe(released, CAPTURING | more)).ok
    main(["status"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "Release 2 answered the newest request, so drift is told of it" in shown
    assert "shares have moved" in shown
    assert after(400, "tool", 0.999, release=3) == []


def test_lost_captures_and_damaged_files_are_shown(released, webhook, capsys, monkeypatch):
    gated_recipe(released, CAPTURING | {"data.mix": [{"source": "feedback"}]})
    home, daemon = Home.from_environment(), Daemon(monkeypatch)
    (one,) = captured([capture("any")])
    about = {"id": one.id, "at": one.at, "messages": one.messages, "answer": one.answer}
    FeedbackLog(home, "tiny").add([Feedback(origin="server", rating=True, **about)])
    main(["status"])
    shown = capsys.readouterr().out
    assert "Feedback received: 1. Not yet in the live release: 1." in shown
    assert "Drift is not measured: release 1 has no labels" in shown

    note_loss(home, "tiny", 7, "the disk is full", has_resumed=False)
    for name in ("captures", "feedback"):
        (home.traffic / "tiny" / f"{name}.sqlite").write_bytes(b"rubbish" * 100)
    assert main(["status"]) == 0
    assert capsys.readouterr().out.count("file is not a database") == 2
    for _ in range(2):
        assert daemon.sense("caretaker") == "No run needs following up."
    (told,) = webhook.texts
    assert main(["status"]) == 0
    shown = capsys.readouterr().out
    assert all("7 requests were not captured" in text for text in (told, shown))
    assert shown.count("file is not a database") == 1  # The caretaker set the captures aside.
