import json
import subprocess
import sys
import threading
import time

import pytest
from pydantic import ValidationError

from tests.bench import Bench
from tests.stages.asking.asker import Asker, numbered, request
from tests.teacher import Raw, Status, endpoint, faulty, prompt_of
from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.ports import is_this_machine
from xtrain_dagster.base.retrying import ASKING, Backoff
from xtrain_dagster.inference.endpoints import Endpoints
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking import claims
from xtrain_dagster.stages.asking import endpoint as endpoint_module
from xtrain_dagster.stages.asking.completions import read_completion
from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies

KEY = "sk-very-secret-key"


@pytest.fixture
def asker(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint_module, "ASKING", Backoff([0] * len(ASKING.pauses)))
    return Asker(tmp_path)


def chosen(message, **fields):
    return Raw({"choices": [{"message": message, "finish_reason": "stop"}], **fields})


def test_no_prompt_is_lost_where_four_requests_in_ten_fail(asker):
    with endpoint(faulty(prompt_of, 0.4)) as server:
        replies = asker.ask(server, numbered(60))
    assert [reply.text for reply in replies] == [f"q{n}" for n in range(60)]
    assert len(server.requests) > 80


def test_a_dead_server_ends_the_run_with_a_transient_error(asker):
    with endpoint(lambda _: Status(500, "boom")) as server:
        with pytest.raises(TransientError, match=r"answered 500: boom.*row id-q0.*Try again later"):
            asker.ask(server, numbered(500), concurrency=1)
        assert len(server.requests) == len(ASKING.pauses) + 1
    with pytest.raises(TransientError, match=r"did not answer.*refused"):
        asker.ask(server, numbered(500))


def test_a_rate_limit_is_waited_out_for_longer_than_a_fault(asker):
    with endpoint(lambda _: Status(429) if len(server.requests) < 30 else "fine") as server:
        assert asker.ask(server, numbered(1))[0].text == "fine"


def test_a_wait_that_the_server_asks_for_binds_every_worker(asker):
    with endpoint(lambda _: "fine") as server, asker.respondent(server) as teacher:
        times, pause = [], Status(429, headers={"Retry-After": "0.2"})
        server.script = lambda _: (
            times.append(time.monotonic()) or (pause if len(times) == 1 else "ok")
        )
        shared, first = teacher._pool.endpoint, KeyedRequest.of(request("a"), "model", 9)
        other = threading.Thread(target=shared.answer, args=(first, 0))
        other.start()
        while not shared._not_before:
            other.join(0.001)
        shared.answer(KeyedRequest.of(request("b"), "model", 9), 0)
        other.join()
    assert min(times[1:]) - times[0] >= 0.2


def test_a_long_wait_is_left_to_a_later_run(asker):
    pause = Status(429, headers={"Retry-After": "3600"})
    with endpoint(lambda _: pause) as server, pytest.raises(TransientError) as caught:
        asker.ask(server, numbered(9), concurrency=1)
    assert (caught.value.retry_after, len(server.requests)) == (3600, 1)


def test_a_server_that_hangs_is_tried_three_times_and_each_counts(asker):
    ended = threading.Event()
    with endpoint(lambda _: ended.wait(20) and "late") as server:
        with pytest.raises(TransientError, match="timed out"):
            asker.ask(server, numbered(1), endpoints=Endpoints(timeout_seconds=0.1))
        ended.set()
    assert (asker.last.spent.requests, asker.last.spent.is_estimate) == (3, True)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (Status(401, f"Incorrect API key: {KEY}"), "key: <hidden>. Check the key in MY_KEY"),
        (Status(403), "may use teacher.model"),
        (Status(404), "most end in /v1"),
        (Status(429, "insufficient_quota"), "Add credit"),
        (Status(400, "Unknown field: top_z"), "answered 400: Unknown field: top_z"),
        (Status(400, "Unknown field: context_length"), "teacher.extra_body"),
        (Raw({"error": {"code": 402, "message": "Pay"}}), "Add credit"),
    ],
)
def test_a_lasting_error_stops_at_once(asker, monkeypatch, status, words):
    monkeypatch.setenv("MY_KEY", KEY)
    with endpoint(lambda _: status) as server, pytest.raises(UsageError, match=words) as caught:
        asker.ask(server, numbered(50), concurrency=1, api_key_env="MY_KEY")
    assert server.keys == [f"Bearer {KEY}"]
    assert KEY not in str(caught.value)
    assert not caught.value.transient


@pytest.mark.parametrize(
    "words",
    [
        "Too many. (context_length_exceeded)",
        "request (900 tokens) exceeds the available context size (512 tokens)",
        "The prompt (length 900) is longer than the maximum model length of 512.",
        "The input (900 tokens) is longer than the model's context length (512 tokens).",
        "'max_completion_tokens' is too large. This model's maximum context length is 512",
        "`inputs` tokens + `max_new_tokens` must be <= 4096",
        "This model's maximum prompt length is 131072",
    ],
)
def test_a_prompt_that_is_too_long_fails_alone(asker, words):
    with endpoint(lambda body: Status(400, words) if prompt_of(body) == "q1" else "a") as server:
        assert [reply.failure for reply in asker.ask(server, numbered(3))] == [
            None,
            "too long",
            None,
        ]


def ended(text, ending, prompt_tokens=None, completion_tokens=None):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [{"message": {"content": text}, "finish_reason": ending}], "usage": usage}


@pytest.mark.parametrize(
    ("ending", "usage", "failure"),
    [
        ("STOP", (9, 5), None),
        ("end_turn", (9, 5), None),
        (None, (9, 5), None),
        ("stop", (9, 500), None),  # Reasoning that the limit does not count.
        ("stop", (9, 8), "cut off"),
        (None, (), "cut off"),
        ("MAX_TOKENS", (9, 5), "cut off"),
        ("insufficient_system_resource", (9, 5), "cut off"),
        ("content_filter: RECITATION", (9, 5), "refused"),
        ("refusal", (9, 5), "refused"),
    ],
)
def test_only_a_reply_that_is_known_to_have_ended_is_whole(ending, usage, failure):
    body = json.dumps(ended("The first step is to", ending, *usage)).encode()
    assert read_completion(body, KeyedRequest.of(request("q"), "m", 8), 0).failure == failure


@pytest.mark.parametrize(
    ("reply", "requests", "tokens"),
    [
        (ended("x", "length", 9, 1023), 1, 1023),
        (ended("", "length"), 1, 1024),
        (ended("x", "length", 1700, 300), 2, 600),
        (ended("x", "length", 4090, 6), 2, 12),
        (ended("x", "length", 9, 6), 10, 60),
    ],
)
def test_a_reply_that_has_no_room_is_not_paid_for_ten_times(asker, reply, requests, tokens):
    with endpoint(lambda _: Raw(reply)) as server:
        assert asker.ask(server, numbered(1))[0].failure == "cut off"
    assert (len(server.requests), asker.last.spent.completion_tokens) == (requests, tokens)


def test_a_reply_that_broke_off_counts_towards_the_cap(asker):
    with endpoint(lambda _: Raw(b'{"choices"', missing=20)) as server:
        with pytest.raises(UsageError, match="has made 5 requests"):
            asker.ask(server, numbered(3), max_requests=5)
        assert len(server.requests) == 5


def test_usage_without_the_replys_tokens_does_not_get_past_max_cost(asker):
    caps = {"price": {"input": 0, "output": 1e6}, "max_cost": 25, "max_tokens": 10}
    with endpoint(lambda _: Raw(ended("four words of text", "stop", 9))) as server:
        with pytest.raises(UsageError, match="max_cost"):
            asker.ask(server, numbered(9), **caps)
        assert len(server.requests) == 2


def test_a_rate_limit_does_not_use_up_the_tries_for_a_fault(asker):
    replies = iter([*[Status(429)] * 20, Status(500), "fine"])
    with endpoint(lambda _: next(replies)) as server:
        assert asker.ask(server, numbered(1))[0].text == "fine"


def test_an_unknown_complaint_fails_one_prompt_among_answered_ones_and_not_all(asker):
    with endpoint(lambda body: Status(400) if prompt_of(body) == "q1" else "a") as server:
        replies = asker.ask(server, numbered(3), concurrency=1)
        assert [reply.cause for reply in replies] == ["", "the endpoint answered 400", ""]
        server.script = lambda body: "a" if prompt_of(body) == "q3" else Status(400, "Expired")
        with pytest.raises(UsageError, match="answered 400: Expired"):
            asker.ask(server, numbered(50), concurrency=1)
    assert len(server.requests) == 3 + 1 + 3


def test_which_hosts_are_reached_without_a_proxy():
    assert all(map(is_this_machine, ["localhost", "a.localhost", "127.0.1.1", "0.0.0.0", "::"]))
    assert not any(map(is_this_machine, ["localhost.example.com", "10.0.0.1"]))


def test_a_redirect_is_not_followed(asker):
    with endpoint(lambda _: "fine") as other:
        moved = Status(307, headers={"Location": other.section["url"] + "/chat/completions"})
        with endpoint(lambda _: moved) as server, pytest.raises(UsageError, match="No redirect"):
            asker.ask(server, numbered(1))
    assert not other.requests


def test_nothing_from_the_environment_is_sent_unasked(asker, monkeypatch):
    with endpoint(lambda _: "fine") as server, endpoint(lambda _: "fine") as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Own: private\nAuthorization: private")
        for name in ("OPENAI_BASE_URL", "http_proxy"):
            monkeypatch.setenv(name, other.section["url"])
        monkeypatch.setenv("no_proxy", "")
        asker.ask(server, numbered(1), url=server.section["url"] + "?api-version=7")
    assert (server.keys, other.requests) == ([None], [])
    assert server.heads[0].startswith("/v1/chat/completions?api-version=7\n")
    assert "private" not in server.heads[0]


@pytest.mark.parametrize("key", ["", "Bearer sk-1", "sk-\u201c1"])
def test_a_key_is_needed_only_to_ask(asker, monkeypatch, key):
    monkeypatch.setenv("MY_KEY", key)
    with endpoint(lambda _: "fine") as server:
        asker.ask(server, numbered(1))
        assert asker.ask(server, numbered(1), api_key_env="MY_KEY")[0].text == "fine"
        with pytest.raises(UsageError, match=r"teacher\.api_key_env: MY_KEY"):
            asker.ask(server, numbered(2), api_key_env="MY_KEY")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "http://me:secret@localhost/v1"},
        {"url": "http://localhost/v1?key=secret"},
        {"url": "http://localhost:port/v1"},
        {"url": "http://localhost/v1", "extra_body": {"n": 4}},
        {"url": "http://localhost/v1", "extra_body": {"max_completion_tokens": 9999}},
    ],
)
def test_a_secret_in_the_url_or_a_field_that_would_pass_the_caps_is_refused(fields):
    with pytest.raises(ValidationError):
        AskedModel(model="m", **fields)


@pytest.mark.parametrize("url", ["http://me:hunter22@localhost/v1", "localhost/v1?key=hunter22"])
def test_the_refusal_of_a_url_does_not_repeat_its_secret(tmp_path, url):
    bench, teacher = Bench(tmp_path, tmp_path), {"url": url, "model": "m"}
    with pytest.raises(UsageError, match=r"teacher\.url") as caught:
        bench.invocation({"teacher": teacher, "data.generate": "answers"})
    assert "hunter22" not in str(caught.value)


def test_fields_that_a_service_refuses_are_changed_once(asker):
    def script(body):
        if "max_tokens" in body:
            return Status(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        if "temperature" in body:
            return Status(400, "'temperature' does not support 0 with this model.")
        return (
            Status(400, "This response_format is unavailable") if "response_format" in body else "7"
        )

    with endpoint(script) as server:
        asked = [request(prompt, schema={"type": "integer"}) for prompt in "ab"]
        assert [reply.text for reply in asker.ask(server, asked, concurrency=1)] == ["7", "7"]
        assert (len(server.requests), len(asker.lines)) == (6, 4)
        assert server.requests[-1]["max_completion_tokens"] == 1024
        assert '{"type": "integer"}' in server.requests[-1]["messages"][0]["content"]
        with pytest.raises(UsageError, match="'temperature' does not support"):
            asker.ask(server, numbered(1), extra_body={"temperature": 0})


def test_labels_are_sent_as_a_strict_object(asker):
    with endpoint(lambda _: '{"answer": "no"}') as server:
        assert asker.ask(server, [request("q", labels=("yes", "no"))])[0].text == "no"
    assert server.requests[0]["response_format"]["json_schema"] == {
        "name": "answer",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"answer": {"type": "string", "enum": ["yes", "no"]}},
            "required": ["answer"],
            "additionalProperties": False,
        },
    }


def test_calls_go_both_ways_in_the_form_of_the_api(asker):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = (
        {"role": "assistant", "content": "", "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": "2"},
    )
    reply = {"tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]}
    with endpoint(lambda _: chosen(reply)) as server:
        (found,) = asker.ask(server, [request("q", examples=turns)])
    assert found.text == '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
    called, result, _ = server.requests[0]["messages"]
    assert called.keys() == {"role", "content", "tool_calls"}
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]


def test_parts_are_joined_and_missing_usage_is_said_to_be_estimated(asker):
    parts = [{"type": "thinking"}, {"type": "text", "text": "Le"}, {"type": "text", "text": "eds"}]
    with endpoint(lambda _: chosen({"content": parts, "reasoning_content": "hm"})) as server:
        assert asker.ask(server, numbered(1))[0].text == "Leeds"
    assert asker.last.spent.is_estimate
    assert "gives no usage" in asker.lines[0]


def test_reasoning_that_only_the_total_counts_is_paid_for(asker):
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 106}
    with endpoint(lambda _: chosen({"content": "a"}, usage=usage)) as server:
        assert asker.ask(server, numbered(1))[0].completion_tokens == 101


def test_a_request_that_another_process_is_making_is_waited_for(asker, monkeypatch):
    hold = (
        "import sys, pathlib; from xtrain_dagster.stages.asking.claims import Claims\n"
        "with Claims(pathlib.Path(sys.argv[1])).claim(sys.argv[2], print): input('held\\n')"
    )
    with endpoint(lambda _: "mine") as server:
        keyed = KeyedRequest.of(request("q"), asker.respondent(server).model.identity, 1024)
        replies = StoredReplies(asker.store)
        command = [sys.executable, "-c", hold, replies.path.with_name("claims"), keyed.key]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()

            def sleep(_, seconds):
                if seconds == claims.POLL_SECONDS:
                    replies.save(keyed, Reply("theirs"))
                    other.kill()
                    other.wait()

            monkeypatch.setattr(endpoint_module.Endpoint, "sleep", sleep)
            assert asker.ask(server, [request("q")])[0].text == "theirs"
    assert not server.requests
