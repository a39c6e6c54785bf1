"""A release whose rows were redacted reads no personal data."""

import json

import openai
import pytest

from tests.apps.serving.capture.capturing import CARD, MAIL, REDACTED, ask, capturing, says
from tests.apps.serving.public_port import LABELLED
from tests.apps.serving.test_chat import chat_with
from tests.apps.serving.test_front import chunks

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions route

RAW, CLEAN = f"I am {MAIL}, card {CARD}", "I am [EMAIL], card [CARD]"


@pytest.fixture
def ports(bench, _first_release):
    with capturing(bench, _first_release) as ports:
        yield ports


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp", "labels"])
def test_no_route_gives_the_model_or_the_capture_a_raw_value(ports, engine):
    tokenizer = ports.odds.tokenizer
    client = (
        ports.open(**REDACTED, **LABELLED) if engine == "labels" else ports.open(engine, **REDACTED)
    )
    ask(client, [{"type": "text", "text": RAW}])
    client.responses.create(model="any", input="red", instructions=RAW)
    client.completions.create(model="any", prompt=RAW)
    client.completions.create(model="any", prompt=tokenizer.encode(RAW))

    def text_of(body):
        prompt = body.get("messages") or body["prompt"]
        prompt = prompt[0] if isinstance(prompt[0], list) else prompt
        return tokenizer.decode(prompt) if isinstance(prompt[0], int) else json.dumps(prompt)

    read = ports.odds.prompts or [*map(text_of, ports.engine.asked)]
    assert len(read) >= 4
    assert all(CLEAN in each for each in read)
    ports.writer.stop()
    assert [each.messages[0]["content"] for each in ports.captured(4)] == [CLEAN] * 4


def test_answers_calls_and_refusals_are_redacted_too(ports):
    client = ports.open(**REDACTED)
    ports.engine.script = [says(RAW), chunks({"content": RAW[:9]}, {"content": RAW[9:]})]
    call = {"id": "c", "function": {"name": "mail", "arguments": json.dumps({"to": MAIL})}}
    turns = [
        {"role": "user", "content": "red"},
        {"role": "assistant", "tool_calls": [call], "reasoning": RAW},
        {"role": "tool", "tool_call_id": "c", "content": RAW},
    ]
    assert ask(client, messages=turns).choices[0].message.content == RAW
    list(ask(client, stream=True))
    with pytest.raises(openai.BadRequestError, match=r"of the type '\[EMAIL\]'"):
        ask(client, [{"type": MAIL}])
    with pytest.raises(openai.BadRequestError, match="far more"):
        ask(client, "1 " * 5000)
    ports.writer.stop()
    assert [each.answer["content"] for each in ports.captured(2)] == [CLEAN] * 2
    assert MAIL not in f"{ports.engine.asked} {ports.traffic()}"


def test_chat_redacts_what_is_typed_and_its_system_prompt(tiny_model, monkeypatch):
    chat, read = chat_with(tiny_model, RAW, **REDACTED), []
    monkeypatch.setattr(chat, "_write", lambda answer: read.append(answer.question.prompt))
    chat.reply(RAW)
    assert chat.model.tokenizer.decode(read[0]).count(CLEAN) == 2
