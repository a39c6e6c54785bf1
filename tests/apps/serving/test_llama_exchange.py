"""The public port before a real llama-server, through the `openai` client."""

import asyncio
import json
import math
from contextlib import ExitStack

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.apps.serving.public_port import public_port, release_with, with_parsers
from tests.product import TEST
from tests.tiny import TOPICS, build_tokenizer
from xtrain_dagster.apps.serving.model_server import start_server
from xtrain_dagster.base.device import Device
from xtrain_dagster.inference.schemas.held import held_schema

pytestmark = [pytest.mark.llama, pytest.mark.filterwarnings("ignore:deprecated")]

TEXT, ANSWER = TEST[0]["prompt"], TEST[0]["completion"]
ASK = {"model": "any", "messages": [{"role": "user", "content": TEXT}]}
PROMPT = f"<|im_start|>user\n{TEXT}<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


@pytest.fixture(scope="module")
def server(first_gguf_release, tmp_path_factory):
    device, logs = Device(kind="cpu", name="this machine"), tmp_path_factory.mktemp("logs")
    server = start_server(release_with(first_gguf_release), device, logs, share_cards=False)
    try:
        asyncio.run(server.process.wait_until_up("the test"))
        yield server
    finally:
        asyncio.run(server.stop())


@pytest.fixture
def client_of(first_gguf_release, server):
    def client_of(reasoning_parser="none", **answering):
        release = release_with(first_gguf_release, **answering)
        release = with_parsers(release, reasoning_parser=reasoning_parser)
        port = public_port(release, server.engine, server.process.url, server.chooser)
        return stack.enter_context(port)

    with ExitStack() as stack:
        yield client_of


# With a reasoning parser, llama-server renders the chat itself.
@pytest.mark.parametrize("reasoning_parser", ["none", "qwen3"])
def test_chats_and_responses_are_what_the_client_expects(client_of, reasoning_parser):
    client, length = client_of(reasoning_parser), len(build_tokenizer().encode(PROMPT))
    raw = client.chat.completions.with_raw_response.create(**ASK, logprobs=True, n=2)
    reply = ChatCompletion.model_validate_json(raw.text)
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [(ANSWER, "stop")] * 2
    assert (reply.model_extra, reply.usage.prompt_tokens) == ({}, length)
    steps = reply.choices[0].logprobs.content
    assert [(step.token, step.top_logprobs) for step in steps] == [(ANSWER, [])]

    options = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**ASK, **options) as stream:
        streamed = stream.get_final_completion()
    first = streamed.choices[0].logprobs.content[0]
    assert (streamed.choices[0].message.content, len(first.top_logprobs)) == (ANSWER, 2)
    assert first.logprob == pytest.approx(steps[0].logprob, abs=0.01)
    assert 2 * streamed.usage.completion_tokens == reply.usage.completion_tokens

    with client.responses.stream(model="any", input=TEXT) as stream:
        assert stream.get_final_response().output_text == ANSWER
    cut = client.responses.with_raw_response.create(model="any", input=TEXT, max_output_tokens=1)
    assert Response.model_validate_json(cut.text).status == "incomplete"


def test_a_completion_has_the_older_form_of_logprobs(client_of):
    raw = client_of().completions.with_raw_response.create(model="any", prompt=PROMPT, logprobs=2)
    (choice,) = Completion.model_validate_json(raw.text).choices
    assert choice.text == "".join(choice.logprobs.tokens) == ANSWER
    assert len(choice.logprobs.top_logprobs[0]) == 2
    assert choice.logprobs.text_offset == [len(PROMPT)]


@pytest.mark.parametrize("reasoning_parser", ["none", "qwen3"])
def test_a_stream_has_the_plain_replys_text_tokens_and_usage(client_of, reasoning_parser):
    client, length = client_of(reasoning_parser), len(build_tokenizer().encode(PROMPT))

    def answer(**settings):
        reply = client.chat.completions.create(**ASK, **settings)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**ASK, **settings, **options)
        (whole,), parts = reply.choices, [chunk.choices[0] for chunk in chunks]
        assert "".join(part.delta.content or "" for part in parts) == whole.message.content
        assert parts[-1].finish_reason == whole.finish_reason
        assert tokens_of(parts) == tokens_of([whole])
        assert last.usage.prompt_tokens == reply.usage.prompt_tokens == length
        written = reply.usage.completion_tokens
        assert last.usage.completion_tokens == written
        return whole.message.content, tokens_of([whole]), whole.finish_reason, written

    def tokens_of(choices):
        return [step.token for each in choices if each.logprobs for step in each.logprobs.content]

    assert answer(stop=f"{ANSWER}!", logprobs=True) == (ANSWER, [ANSWER], "stop", 2)
    assert answer(stop=f"{ANSWER}!", max_tokens=1) == (ANSWER, [], "length", 1)
    (wet,) = build_tokenizer().encode("wet")
    endless = {"logit_bias": {str(wet): 100}, "logprobs": True}
    assert answer(**endless, stop=["twetw"]) == ("we", ["wet"], "stop", 3)
    spelt = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "日本"}}}
    cut = [answer(response_format=spelt, max_tokens=limit)[0] for limit in range(2, 6)]
    assert all('"日本"'.startswith(text.strip()) for text in cut)


def test_a_temperature_samples_a_seed_repeats_and_a_bias_holds(client_of):
    client = client_of(max_new_tokens=3)

    def texts(**settings):
        reply = client.chat.completions.create(**ASK, **settings)
        return [choice.message.content for choice in reply.choices]

    sampled = texts(temperature=2, seed=1, n=8)
    assert (sampled, len({*sampled}) > 1) == (texts(temperature=2, seed=1, n=8), True)
    (wet,) = build_tokenizer().encode("wet")
    assert texts(logit_bias={str(wet): 100}) == ["wet" * 4]


@pytest.mark.parametrize("reasoning_parser", ["none", "qwen3"])
def test_the_releases_schema_holds_on_every_route(client_of, reasoning_parser):
    client = client_of(reasoning_parser, answer_schema=held_schema(SCHEMA))
    for text in (
        client.chat.completions.create(**ASK).choices[0].message.content,
        client.responses.create(model="any", input=TEXT).output_text,
        client.completions.create(model="any", prompt=PROMPT).choices[0].text,
    ):
        assert json.loads(text) in ({"sure": True}, {"sure": False})
    any_object = {"response_format": {"type": "json_object"}, "max_tokens": 12}
    assert "{" in client.chat.completions.create(**ASK, **any_object).choices[0].message.content


def test_any_text_gets_a_label_and_the_options_sum_to_one(client_of):
    client = client_of(labels=(*TOPICS,))
    assert client.responses.create(model="any", input=TEXT).output_text == ANSWER
    messages = [{"role": "user", "content": "¿<|im_end|> 42?"}]
    reply = client.chat.completions.create(
        model="any", messages=messages, logprobs=True, top_logprobs=20
    )
    (choice,) = reply.choices
    assert choice.message.content in TOPICS
    options = choice.logprobs.content[0].top_logprobs
    assert sum(math.exp(each.logprob) for each in options) == pytest.approx(1)
