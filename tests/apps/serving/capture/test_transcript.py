"""What is captured of each kind of request."""

import openai
import pytest

from tests.apps.serving.billing.buyer import PAY_TO, paying_session
from tests.apps.serving.billing.facilitator import Facilitator
from tests.apps.serving.capture.capturing import TOOL, ask, refusal, says, tell
from tests.apps.serving.public_port import LABELLED, release_with, with_template
from tests.apps.serving.test_front import TEMPLATE, chunks
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.recipe.release import X402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions route

SYSTEM, USER = {"role": "system", "content": "old"}, {"role": "user", "content": "big red apple"}


def test_each_route_is_captured_under_the_id_that_its_client_got(ports):
    client, text = ports.open(system_prompt="old", **LABELLED), USER["content"]
    reply = ask(client)
    ids = [
        reply.id,
        *{part.id for part in ask(client, stream=True)},
        client.completions.create(model="any", prompt=text).id,
        *{part.id for part in client.completions.create(model="any", prompt=text, stream=True)},
        client.responses.create(model="any", input=text).id,
        [*client.responses.create(model="any", input=text, stream=True)][-1].response.id,
    ]
    captures = ports.captured(6)
    assert [each.id for each in captures] == ids
    for each in captures:
        assert (each.messages, each.answer["content"]) == ((SYSTEM, USER), "red apple")
        assert (each.release, each.is_chat, each.is_whole) == (1, True, True)
        assert (each.has_default_system, each.has_own_system) == (True, False)
        assert each.confidence == reply.choices[0].confidence
        assert 0 < each.seconds < 60

    client.responses.create(model="any", input=text, instructions="")
    last = ports.captured(7)[-1]
    assert (last.messages, last.has_own_system, last.has_default_system) == ((USER,), True, False)


def test_each_choice_has_its_own_prompt_and_tokens_are_kept_as_text(ports):
    tokens = ports.odds.tokenizer.encode("old plum")
    client = ports.open("transformers")
    reply = client.completions.create(model="any", prompt=["red", tokens], n=2)
    seen = [(each.choice, each.messages[0]["content"], each.is_chat) for each in ports.captured(1)]
    assert seen == [(n, text, False) for n, text in enumerate(["red"] * 2 + ["old plum"] * 2)]
    assert refusal(client, reply.id, correction="pear")[:2] == (400, "not_trainable")


def test_streamed_reasoning_and_calls_become_a_rows_turn(ports, tmp_path):
    release = with_template(release_with(ports.first_release), tmp_path / "model", TEMPLATE)
    call = {"index": 0, "id": "c1", "function": {"name": "weigh", "arguments": '{"k'}}
    rest = {"index": 0, "function": {"arguments": 'g": 2}'}}
    deltas = ({"reasoning": "h"}, {"reasoning": "m"}, {"content": "a\r\n"}, {"tool_calls": [call]})
    ports.engine.script = [chunks(*deltas, {"tool_calls": [rest]}, reason="tool_calls")]
    client = ports.open(release=release)
    *_, last = ask(client, stream=True, tools=[TOOL])
    (capture,) = ports.captured(1)
    made = {"id": "c1", "type": "function", "function": {"name": "weigh", "arguments": {"kg": 2}}}
    said = {"content": "a\r\n", "reasoning_content": "hm", "tool_calls": [made]}
    assert (capture.answer, capture.tools) == ({"role": "assistant", **said}, (TOOL,))

    def calling(name, arguments):
        return {
            "content": "a",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }

    assert tell(client, last.id, correction=calling("weigh", '{"kg":2}'))["verdict"] == "approved"
    assert tell(client, last.id, correction=calling("weigh", {"kg": 3}))["verdict"] == "corrected"
    assert "did not offer" in refusal(client, last.id, correction=calling("eat", {}))[2]


def test_an_answer_that_was_cut_or_broke_off_is_kept_but_cannot_be_approved(ports):
    client = ports.open()
    broken = 200, [{"choices": [{"index": 0, "delta": {"content": "fr"}}]}, {"error": "fault"}]
    ports.engine.script = [(500, {"error": "fault"}), says("fr", "length"), broken]
    with pytest.raises(openai.InternalServerError):
        ask(client)
    ask(client)
    with pytest.raises(openai.APIError):
        list(ask(client, stream=True))
    captures = ports.captured(2)
    assert [(each.answer["content"], each.is_whole) for each in captures] == [("fr", False)] * 2
    for fields in ({"rating": True}, {"correction": "fr"}):
        assert "cut short" in refusal(client, captures[0].id, **fields)[2]
    assert tell(client, captures[0].id, correction="fruit")["verdict"] == "corrected"
    assert not ports.entries()[0].is_whole


def test_no_media_is_kept(ports):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 99}}
    client = ports.open()
    reply = ask(client, [{"type": "text", "text": "what is it"}, image])
    (capture,) = ports.captured(1)
    assert (capture.messages[0]["content"], capture.is_chat) == ("what is it\n[image_url]", False)
    assert b"QUJD" not in ports.traffic()
    assert refusal(client, reply.id, rating=True)[:2] == (400, "not_trainable")


def test_only_a_request_that_was_paid_for_is_captured_and_its_buyer_gives_no_feedback(
    ports, tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    url = ports.stack.enter_context(Facilitator()).address
    terms = Terms(X402(network="base", pay_to=PAY_TO, facilitator_url=url), tmp_path / "paid")
    client = ports.open(terms=terms)
    reply = paying_session("exact").post(f"{client.base_url}responses", json={"input": "red"})
    assert [each.id for each in ports.captured(1)] == [reply_id := reply.json()["id"]]
    assert refusal(client, reply_id, rating=True)[0] == 403

    operator = ports.open(terms=terms, key="s3cret")
    assert refusal(operator.with_options(api_key="-"), reply_id, rating=True)[0] == 401
    assert tell(operator, reply_id, rating=True)["is_new"]
