import threading
from collections import Counter
from dataclasses import replace

import pytest

from tests.stages.asking.asker import Asker, numbered, request
from tests.teacher import Said, Status, endpoint, prompt_of
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.forcing import ForcedStore
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.stages.asking import respondent
from xtrain_dagster.stages.asking.label_sets import LabelSet
from xtrain_dagster.stages.asking.stored_replies import (
    StoredReplies,
    erase_replies,
    replies_file,
)


@pytest.fixture
def asker(tmp_path):
    return Asker(tmp_path)


def echo(body):
    return f"answer to {prompt_of(body)}"


def stored_bytes(asker):
    return b"".join(path.read_bytes() for path in replies_file(asker.store).parent.iterdir())


def test_replies_come_in_order_and_only_new_requests_are_made(asker, monkeypatch):
    monkeypatch.setattr(respondent, "BATCH", 4)
    monkeypatch.setattr(respondent, "AHEAD", 6)
    with endpoint(echo) as server:
        first = asker.ask(server, numbered(20))
        second = asker.ask(server, numbered(30), price={"input": 1e6, "output": 2e6})
    assert [reply.text for reply in first] == [f"answer to q{n}" for n in range(20)]
    assert [reply.is_new for reply in second] == [False] * 20 + [True] * 10
    assert len(server.requests) == 30
    spent = asker.last.spent  # A prompt is one word and a reply three, so each costs 1 + 3 * 2.
    assert (spent.requests, spent.stored, spent.cost, spent.saved) == (10, 20, 70, 140)


def test_equal_requests_are_asked_once_whatever_their_examples(asker):
    shown = ({"role": "user", "content": "a"}, {"role": "assistant", "content": "b"})
    with endpoint(echo) as server:
        asked = [request("q"), request("q", examples=shown), request("q", variant="2")]
        replies = asker.ask(server, asked)
    assert [reply.is_new for reply in replies] == [True, False, True]
    assert len(server.requests) == 2


def test_another_model_is_asked_again_and_another_spelling_of_the_url_is_not(asker):
    with endpoint(echo) as server:
        asker.ask(server, numbered(1))
        asker.ask(server, numbered(1), url=server.section["url"] + "/chat/completions/")
        assert len(server.requests) == 1
        asker.ask(server, numbered(1), model="other")
        asker.ask(server, numbered(1), extra_body={"temperature": 1})
    assert [body["temperature"] for body in server.requests] == [0, 0, 1]


def test_a_slow_reply_does_not_hold_up_the_rest(asker, monkeypatch):
    monkeypatch.setattr(respondent, "BATCH", 4)
    last_was_asked = threading.Event()

    def script(body):
        if prompt_of(body) == "q19":
            last_was_asked.set()
        return "late" if prompt_of(body) == "q0" and not last_was_asked.wait(20) else "fine"

    with endpoint(script) as server:
        assert {reply.text for reply in asker.ask(server, numbered(20), concurrency=2)} == {"fine"}


def test_one_asking_may_feed_another(asker):
    with endpoint(echo) as server, asker.respondent(server) as teacher:
        second = (request(reply.text) for reply in teacher.ask(numbered(3), 3, "first"))
        texts = [reply.text for reply in teacher.ask(second, 3, "second")]
    assert texts == [f"answer to answer to q{n}" for n in range(3)]


FAILING = {
    "refuses": Said(refusal="No."),
    "filtered": Status(400, "The response was filtered by the content management policy."),
    "says nothing": " ",
    "runs on": Said("one two three four", "length"),
    "long": Status(400, "This model's maximum context length is 8 tokens."),
}


def test_failures_are_stored_and_asked_again_only_when_that_can_help(asker):
    def asked(**options):
        server.requests.clear()
        replies = asker.ask(server, [*map(request, ["good", *FAILING])], **options)
        failures = [None, "refused", "refused", "empty", "cut off", "too long"]
        assert [reply.failure for reply in replies] == failures
        assert [reply.text for reply in replies] == ["fine"] + [""] * 5
        return Counter(map(prompt_of, server.requests))

    with endpoint(lambda body: FAILING.get(prompt_of(body), "fine")) as server:
        assert asked(max_tokens=4) == dict.fromkeys(["good", *FAILING], 1) | {"says nothing": 10}
        assert asked(max_tokens=4) == {}
        assert asked(max_tokens=5).keys() == {"runs on"}
        assert asked(max_tokens=3).keys() == {"long"}
        assert asked(max_tokens=4, retry_failed=True).keys() == FAILING.keys()
        assert asked(max_tokens=4, store=ForcedStore(asker.store.root, 0)).keys() == FAILING.keys()


def test_a_model_that_never_holds_to_the_labels_is_soon_asked_only_twice(asker):
    with endpoint(lambda _: "neither") as server:
        asked = [replace(each, labels=("yes", "no")) for each in numbered(12)]
        assert {r.failure for r in asker.ask(server, asked, concurrency=1)} == {"unreadable"}
    assert len(server.requests) == 8 * 6 + 4 * 2
    assert [body["temperature"] for body in server.requests[:4]] == [0, 0, 0.7, 0.7]


def test_erasure_leaves_no_bytes_and_no_prompt_was_ever_stored(asker):
    said = {"prompt-1": "Ada lives in Leeds", "prompt-2": "Call 0113 496", "prompt-3": "harmless"}
    with endpoint(lambda body: said[prompt_of(body)]) as server:
        asker.ask(server, [request(prompt, about=(prompt[-1],)) for prompt in said])
        asker.ask(server, [request("prompt-1", about=("copy",))])
    assert b"prompt-" not in stored_bytes(asker)

    def rewrite(ids, text):
        return None if "copy" in ids else text.replace("0113", "")

    home = Home(asker.folder)
    assert erase_replies(home, rewrite, dry_run=True) == [replies_file(asker.store)]
    assert b"Leeds" in stored_bytes(asker)
    assert erase_replies(home, rewrite, dry_run=False) == [replies_file(asker.store)]
    assert erase_replies(home, rewrite, dry_run=False) == []
    left = stored_bytes(asker)
    assert [word in left for word in (b"Leeds", b"0113", b"496", b"harmless")] == [
        False,
        False,
        True,
        True,
    ]


def test_erasing_and_estimating_make_no_store(asker):
    with endpoint(echo) as server:
        assert asker.respondent(server).estimate(numbered(2)).requests == 2
    assert erase_replies(Home(asker.folder), lambda *_: None, dry_run=False) == []
    assert not asker.store.root.exists()


def test_gc_keeps_replies(asker):
    with endpoint(echo) as server:
        asker.ask(server, numbered(2))
        collect_garbage(Home(asker.folder), {}, 0, dry_run=False)
        assert not any(reply.is_new for reply in asker.ask(server, numbered(2)))


def test_stored_replies_are_found_by_the_same_key(asker):
    with endpoint(echo) as server:
        asked = request("q", variant="v")
        asker.ask(server, [asked])
        with StoredReplies(asker.store).transaction() as database:
            (key,) = database.execute("SELECT key FROM replies").fetchone()
        form = hash_value([asker.last.model.identity, [], None])
        assert key == hash_value([form, asked.messages, (), "v"])
        assert not asker.ask(server, [asked])[0].is_new


def chosen_from(*labels, rare=(), **fields):
    return request("q", labels=labels, label_set=LabelSet(labels, frozenset(rare)), **fields)


@pytest.mark.parametrize(
    ("later", "text", "is_new"),
    [
        (chosen_from("Lost Card", "-1", "fee"), "Lost Card", False),
        (chosen_from("lost_card", "fee"), "lost_card", False),
        (chosen_from("lost_card", "-1", "fee", "fe", rare=["fe"]), "lost_card", False),
        (chosen_from("lost_card", "x", "y", rare=["x", "y"]), "lost_card", True),
        (chosen_from("lost_card", "1", "fee"), "lost_card", True),
        (chosen_from("fee", "-1"), "fee", True),
    ],
)
def test_a_label_is_asked_for_again_only_where_the_choice_has_changed(asker, later, text, is_new):
    first = chosen_from("lost_card", "-1", "fee")
    with endpoint(lambda _: "lost_card") as server:
        asker.ask(server, [first])
        assert asker.respondent(server).estimate([later]).repeated == is_new
        server.script = lambda _: text
        (reply,) = asker.ask(server, [replace(later, about=("copy",))])
        assert (reply.text, reply.is_new) == (text, is_new)
        assert not asker.ask(server, [first])[0].is_new
        erase_replies(Home(asker.folder), lambda i, t: None if "copy" in i else t, dry_run=False)
        assert asker.ask(server, [later])[0].is_new


def test_a_damaged_or_newer_store_is_named_and_nothing_is_paid_again(asker):
    with endpoint(echo) as server:
        asker.ask(server, numbered(2))
        with StoredReplies(asker.store).transaction() as database:
            database.execute("PRAGMA user_version = 99")
        with pytest.raises(UsageError, match="has format 99"):
            asker.ask(server, numbered(2))
        replies_file(asker.store).write_bytes(b"not a database" * 100)
        with pytest.raises(StageError, match=r"replies\.sqlite are damaged.*paid for again"):
            asker.ask(server, numbered(2))
    assert len(server.requests) == 2
