"""`POST /v1/feedback`."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import openai
import psutil
import pytest

from tests import vllm_stand_in
from tests.apps.serving.capture.capturing import MAIL, ask, health, refusal, says, tell
from tests.apps.serving.public_port import LABELLED
from tests.apps.serving.serving import WITH_A_CARD, serving
from tests.product import GATED
from tests.waiting import wait_for
from xtrain_dagster.apps.serving.capture import writer
from xtrain_dagster.traffic.feedback import FeedbackLog
from xtrain_dagster.traffic.losses import recent_loss


def test_the_latest_wins_a_repeat_adds_nothing_and_feedback_outlasts_its_capture(ports):
    client = ports.open()
    reply_id = ask(client).id
    receipt = {"object": "feedback", "id": reply_id, "index": 0, "verdict": "corrected"}
    assert tell(client, reply_id, correction="pear") == receipt | {"is_new": True}
    assert tell(client, reply_id, correction="pear", rating=None) == receipt | {"is_new": False}
    ports.captured(1)
    assert ports.captures.expire(datetime.now(UTC)) == 1
    assert tell(client, reply_id, correction="\nfruit \n")["verdict"] == "approved"
    for rating in (False, "Down", "false", True, "up"):
        tell(client, reply_id, rating=rating)
    said = [
        (each.correction and each.correction["content"], each.rating) for each in ports.entries()
    ]
    assert said == [("pear", None), (None, True), (None, False), (None, True)]
    assert ports.log.latest(reply_id).messages == ({"role": "user", "content": "big red apple"},)


@pytest.mark.parametrize("is_a_repeat", [False, True])
def test_feedback_that_is_held_up_does_not_overrule_a_later_one(ports, monkeypatch, is_a_repeat):
    client, add = ports.open(), FeedbackLog.add_if_new
    reply_id, has_begun, may_end = ask(client).id, threading.Event(), threading.Event()

    def held_up(log, entry):
        if entry.correction["content"] == "earlier":
            has_begun.set()
            may_end.wait(20)
        return add(log, entry)

    monkeypatch.setattr(FeedbackLog, "add_if_new", held_up)
    if is_a_repeat:
        tell(client, reply_id, correction="later")
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(tell, client, reply_id, correction="earlier")
        has_begun.wait(20)
        tell(client, reply_id, correction="later")
        may_end.set()
    assert not earlier.result()["is_new"]
    assert ports.log.latest(reply_id).correction["content"] == "later"


def test_feedback_at_one_server_waits_for_the_capture_of_another(ports, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_SECONDS", 0.2)
    clients = ports.open(), ports.open()

    def ask_and_tell(number):
        reply = ask(clients[number % 2], f"apple {number}")
        tell(clients[1 - number % 2], reply.id, correction=str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask_and_tell, range(8)))
    pairs = {(each.messages[0]["content"], each.correction["content"]) for each in ports.entries()}
    assert pairs == {(f"apple {number}", str(number)) for number in range(8)}


def test_what_cannot_be_taken_is_refused_with_its_cause(ports):
    client = ports.open()
    reply_id = ask(client).id
    twice = ask(client, messages=[{"role": "user", "content": "red"}] * 2).id
    for about, fields, expected in [
        ("nonsense", {"rating": True}, (404, "unknown_id", "No captured answer")),
        (f"cmpl-018000000000{'0' * 20}", {"rating": True}, (404, "expired_id", "after 30 days")),
        (None, {"rating": True}, (400, "missing_required_parameter", "id:")),
        (twice, {"rating": True}, (400, "not_trainable", "both the user's")),
        (reply_id, {}, (400, "missing_required_parameter", "a correction or a rating")),
        *((reply_id, {"rating": n}, (400, "invalid_value", "Stars")) for n in (4, 1, "1", 0)),
        (reply_id, {"rating": False, "correction": "a"}, (400, "invalid_value", "not both")),
        (reply_id, {"rating": True, "note": "a"}, (400, "unknown_parameter", "note:")),
        (reply_id, {"rating": True, "index": 1}, (400, "invalid_value", "no such choice")),
        (reply_id, {"correction": " \n"}, (400, "invalid_value", "empty")),
        (reply_id, {"correction": True}, (400, "invalid_value", "Give a text")),
        (
            reply_id,
            {"correction": {"role": "user", "content": "a"}},
            (400, "invalid_value", "turn"),
        ),
        (reply_id, {"correction": "a" * 2**20}, (413, None, "1 MiB")),
    ]:
        status, code, message = refusal(client, about, **fields)
        assert (status, code) == expected[:2], fields
        assert expected[2] in message
    assert ports.entries() == []


def test_a_correction_is_a_label_that_the_recipe_lists_now_or_else_one_of_the_release(ports):
    client = ports.open(**LABELLED)
    reply_id = ask(client, n=2).id
    assert "The nearest is 'red apple'" in refusal(client, reply_id, correction="Red Appel")[2]
    assert "no label '3'" in refusal(client, reply_id, correction=3)[2]
    tell(client, reply_id, correction=" big ", index=1)
    ports.recipe(data__labels=["red", 3])
    tell(client, reply_id, correction=3)
    assert "no label 'big'" in refusal(client, reply_id, correction="big")[2]
    said = [(each.id, each.correction["content"]) for each in ports.entries()]
    assert said == [(f"{reply_id}#1", "big"), (reply_id, "3")]


def test_a_correction_holds_to_the_schema_in_the_answers_spacing_and_is_redacted(ports):
    fields = {"to": {"type": "string"}, "kg": {"type": "integer"}}
    ports.recipe(data__redact=True)
    client = ports.open(answer_schema={"type": "object", "properties": fields})
    ports.engine.script = [says('{"to":"a","kg":1}')]
    reply_id = ask(client).id
    assert "breaks the schema at $.kg" in refusal(client, reply_id, correction={"kg": "2"})[2]
    assert "not JSON" in refusal(client, reply_id, correction="two")[2]
    assert MAIL not in refusal(client, reply_id, rating=True, **{MAIL: 1})[2]
    assert tell(client, reply_id, correction='{"kg": 1, "to": "a"}')["verdict"] == "approved"
    tell(client, reply_id, correction={"kg": 2, "to": MAIL})
    assert ports.entries()[-1].correction["content"] == '{"to":"[EMAIL]","kg":2}'


def test_a_small_or_hidden_change_is_a_correction(ports):
    ports.recipe(data__redact=True)
    client = ports.open()
    for answer, correction, kept in [
        ("return x", "    return x", "    return x"),
        ("Prix : 5 €", "Prix\xa0: 5\xa0€", "Prix\xa0: 5\xa0€"),
        (f"Write to {MAIL}", "Write to bob@gmail.com", "Write to [EMAIL]"),
    ]:
        ports.engine.script = [says(answer)]
        assert tell(client, ask(client).id, correction=correction)["verdict"] == "corrected"
        assert ports.entries()[-1].correction["content"] == kept


@pytest.mark.faults
def test_a_hang_up_a_file_limit_and_a_kill_under_load(released, ports, tmp_path, monkeypatch):
    vllm_stand_in.install(tmp_path / "bin", monkeypatch)
    released.recipe(GATED | {"serve.capture": True})
    acknowledged, other = [], ports.open()

    def ask_and_tell(asked, told):
        with suppress(openai.APIConnectionError):
            while True:
                tell(told, reply_id := ask(asked).id, correction=reply_id)
                acknowledged.append(reply_id)

    with serving(tmp_path / "log", program=WITH_A_CARD) as served:
        client, process = served.client, psutil.Process(served.process.pid)
        with ask(client, stream=True) as stream:
            reply_id = next(stream).id
        capture = wait_for(lambda: ports.captures.find(reply_id), 20)
        assert (capture.answer["content"], capture.is_whole) == ("begun", False)

        usual = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
        assert [ask(client).choices[0].message.content for _ in range(5)] == ["?"] * 5
        wait_for(lambda: getattr(recent_loss(ports.home, "tiny"), "requests", 0) == 5, 20)
        assert health(client)["capture"]["lost"] == 5
        served.says("Requests are answered, but not captured")
        assert refusal(client, reply_id, correction="a")[1] == "not_kept"
        process.rlimit(resource.RLIMIT_FSIZE, usual)

        pairs = [(client, client)] * 4 + [(other, client)] * 2
        threads = [threading.Thread(target=ask_and_tell, args=pair) for pair in pairs]
        for thread in threads:
            thread.start()
        served.says("Capture has resumed")
        wait_for(lambda: len(acknowledged) > 60, 60)
        served.process.kill()
        for thread in threads:
            thread.join()
    kept = {each.id for each in ports.entries() if each.correction["content"] == each.id}
    assert kept >= {*acknowledged}
    assert tell(other, acknowledged[-1], rating=False)["is_new"]
