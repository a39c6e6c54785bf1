"""Capture never fails a request, and follows the recipe as it is now."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.apps.serving.capture.capturing import MAIL, ask, health, refusal, says, tell
from tests.waiting import wait_for
from xtrain_dagster.apps.serving.capture import writer
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.traffic.captures import Capture
from xtrain_dagster.traffic.database import Database
from xtrain_dagster.traffic.losses import recent_loss


def test_nothing_is_kept_unasked(ports):
    ports.bench.recipe()
    client = ports.open()
    assert refusal(client, ask(client).id, rating=True)[:2] == (400, "capture_off")
    ports.writer.stop()
    assert (health(client), ports.said) == ({"status": "ok", "release": 1}, [])
    assert not ports.home.traffic.exists()


def test_a_full_disk_fails_no_completion_and_is_reported_until_there_is_room(ports, monkeypatch):
    client, prepare = ports.open(), Database._prepare
    tell(client, first := ask(client).id, rating=True)
    ports.captured(1)

    def without_room(database, connection):
        prepare(database, connection)
        connection.execute("PRAGMA max_page_count = 1")  # Or as many as it has.

    with monkeypatch.context() as patch:
        patch.setattr(Database, "_prepare", without_room)
        for lost in (1, 2, 3):
            assert ask(client, "apple " * 2000).choices[0].message.content == "fruit"
            wait_for(
                lambda n=lost: getattr(recent_loss(ports.home, "tiny"), "requests", 0) == n, 20
            )
        assert health(client)["capture"] == {"kept": 1, "lost": 3, "problem": "the disk is full"}
        assert refusal(client, first, correction="pear " * 2000)[:2] == (507, "not_kept")
    assert [line.partition(" (")[0].partition(":")[0] for line in ports.said[1:]] == [
        "Requests are answered, but not captured",
        "Feedback is being refused",
    ]
    ask(client)
    ports.writer.stop()
    assert health(client)["capture"] == {"kept": 2, "lost": 3, "problem": None}
    assert ports.said[-1] == "Capture has resumed. Requests lost so far: 3."
    assert str(recent_loss(ports.home, "tiny")).endswith("the disk is full. Capture has resumed.")
    assert [entry.rating for entry in ports.entries()] == [True]


@pytest.mark.parametrize(("total", "spared"), [(10**12, 2**30), (10**9, 10**8)])
def test_captures_leave_room_for_feedback(ports, monkeypatch, total, spared):
    disk = SimpleNamespace(total=total, free=spared + 5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    client = ports.open()
    reply_id = ask(client).id
    ports.captured(1)
    disk.free = spared + 100
    ask(client)
    wait_for(lambda: recent_loss(ports.home, "tiny"), 20)
    assert health(client)["capture"]["problem"].startswith("the disk is full")
    assert tell(client, reply_id, rating=True)["is_new"]
    assert len(ports.captured(1)) == 1


def test_an_odd_answer_costs_no_other_capture(ports, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_SECONDS", 60)
    odd = ['{"q": "cut \\ud83d"}', '{"q": NaN}', '{"q": ' + "[" * 197 + "]" * 197 + "}"]
    calls = [{"id": "a", "function": {"name": "weigh", "arguments": each}} for each in odd]
    client = ports.open()
    ports.engine.script = [says("", tool_calls=calls), says("spoilt")]
    ids, columns = [ask(client).id for _ in range(3)], Capture.columns

    def failing(capture):
        spoilt = {"answer": {"content": "\ud83d"}} if capture.id == ids[1] else {}
        return columns(capture.model_copy(update=spoilt))

    monkeypatch.setattr(Capture, "columns", failing)
    ports.writer.stop()
    first, last = ports.captured(2)
    assert [each["function"]["arguments"] for each in first.answer["tool_calls"]] == odd
    assert (last.id, ports.writer.tally.lost) == (ids[2], 1)


def test_a_damaged_file_is_set_aside_and_capture_and_feedback_go_on(ports):
    client, path = ports.open(), ports.captures.database.path
    tell(client, reply_id := ask(client).id, rating=True)
    ports.captured(1)
    path.write_bytes(b"x" * 5000)
    later = ask(client).id
    assert [each.id for each in ports.captured(2)] == [later]
    path.write_bytes(b"x" * 5000)
    assert tell(client, reply_id, rating=False)["is_new"]
    assert [line.startswith(f"{path} is damaged") for line in ports.said[1:]] == [True, True]


@pytest.mark.parametrize(("line", "lost"), [("capture: true", 1), ("# capture: true", 0)])
def test_a_recipe_that_is_broken_from_the_start_counts_its_losses(ports, line, lost):
    ports.recipe().write_text(f"serve:\n  {line}\n  typo: [")
    ask(ports.open())
    ports.writer.stop()
    assert getattr(recent_loss(ports.home, "tiny"), "requests", 0) == lost


def test_a_locked_file_holds_up_no_request_and_what_waits_is_bounded(ports, monkeypatch):
    monkeypatch.setattr(writer, "MOST_WAITING", 3)
    monkeypatch.setattr(writer, "MOST_REQUEST_BYTES", 1000)
    ports.captures.add([])
    client = ports.open()
    with closing(sqlite3.connect(ports.captures.database.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        ask(client, "apple " * 200)
        ids = [ask(client).id for _ in range(5)]
        assert health(client)["capture"]["lost"] == 3
        assert tell(client, ids[0], rating=True)["is_new"]
    ports.writer.stop()
    assert [each.id for each in ports.captured(3)] == ids[:3]


def test_an_edit_holds_for_the_next_request_and_a_broken_recipe_keeps_nothing(ports):
    client = ports.open()
    path = ports.recipe(data__redact=True)
    reply = ask(client, f"I am {MAIL}")
    assert ports.captured(1)[0].messages[0]["content"] == "I am [EMAIL]"

    path.write_text("{")
    ask(client, f"I am {MAIL}")
    assert refusal(client, reply.id, correction=MAIL)[:2] == (503, "not_kept")
    wait_for(lambda: health(client)["capture"]["problem"] == "the recipe is gone or broken", 20)

    ports.bench.recipe()
    ask(client, f"I am {MAIL}")
    ports.writer.stop()
    assert (len(ports.captured(1)), ports.said[-1]) == (1, "Capture is off.")
    assert MAIL.encode() not in ports.traffic()


def test_a_names_model_that_cannot_be_loaded_stops_the_start(ports):
    ports.recipe(data__redact={"names": True, "names_model": str(ports.bench.model)})
    with pytest.raises(UsageError, match="is no token classifier"):
        ports.open()


def test_old_captures_expire_without_a_trace_though_capture_is_off(ports):
    def capture(number, days):
        turn = {"role": "user", "content": f"aged {days} days " * (1 + number % 40)}
        at, asked = datetime.now(UTC) - timedelta(days=days), {"messages": [turn], "answer": turn}
        return Capture(id=str(number), at=at, release=1, route="", seconds=1, **asked)

    ports.captures.add(capture(number, 3 if number < 1500 else 1) for number in range(1600))
    ports.bench.recipe({"serve.capture_days": 2})
    ports.open()
    ports.writer.stop()
    assert len(ports.captured(0)) == 100
    assert b"aged 3" not in ports.traffic()


def test_captures_are_rewritten_in_place(ports):
    client = ports.open()
    ids = [ask(client, text).id for text in ("red", MAIL)]
    ports.captured(2)
    plain = {"messages": ({"role": "user", "content": "red"},)}
    assert ports.captures.rewrite(lambda each: each.model_copy(update=plain)) == 1
    assert [each.id for each in ports.captured(2)] == ids
    assert MAIL.encode() not in ports.traffic()
