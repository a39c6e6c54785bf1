"""A release with labels at the public port, before a model whose odds are known."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.apps.serving.public_port import LABELLED, Odds, public_port, release_with
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.calibration import Calibration

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions route

ASK = {"model": "any", "messages": [{"role": "user", "content": "wet"}]}
PROMPT = (
    "<|im_start|>system\nold<|im_end|>\n<|im_start|>user\nwet<|im_end|>\n<|im_start|>assistant\n"
)
# Odds of 16 to 9, under a slope of a half, are 4 to 3.
CONFIDENCE = pytest.approx(4 / 7)


@pytest.fixture(scope="module")
def odds():
    return Odds()


@pytest.fixture(scope="module")
def client(_first_release, odds):
    release = release_with(_first_release, system_prompt="old", **LABELLED)
    with public_port(
        replace(release, calibration=Calibration(slope=0.5)), "vllm", "", odds
    ) as port:
        yield port


def test_a_chat_gets_a_label_with_its_confidence_usage_and_logprobs(client, odds):
    raw = client.chat.completions.with_raw_response.create(**ASK, logprobs=True, top_logprobs=5)
    reply = ChatCompletion.model_validate_json(raw.text)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("red apple", "stop")
    assert (choice.confidence, odds.prompts[-2]) == (CONFIDENCE, PROMPT)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(odds.tokenizer.encode(PROMPT)), 3)
    assert [
        (step.token, {top.token: round(math.exp(top.logprob), 6) for top in step.top_logprobs})
        for step in choice.logprobs.content
    ] == [("red", {"red": 0.8, "big": 0.2}), (" apple", {" apple": 0.8, "": 0.2})]


def test_streams_and_the_other_routes_give_the_same(client, odds):
    with client.chat.completions.stream(**ASK, logprobs=True) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.confidence) == ("red apple", CONFIDENCE)
    assert len(choice.logprobs.content) == 2
    with client.responses.stream(model="any", input="wet", top_logprobs=1) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, client.responses.create(model="any", input="wet", top_logprobs=1)):
        assert (response.output_text, response.confidence) == ("red apple", CONFIDENCE)
        assert [step.token for step in response.output[0].content[0].logprobs] == ["red", " apple"]
    for prompt in ("wet", PROMPT, odds.tokenizer.encode(PROMPT)):
        raw = client.completions.with_raw_response.create(model="any", prompt=prompt, logprobs=0)
        (choice,) = Completion.model_validate_json(raw.text).choices
        assert (choice.text, choice.confidence, odds.prompts[-2]) == (
            "red apple",
            CONFIDENCE,
            PROMPT,
        )
        assert math.exp(sum(choice.logprobs.token_logprobs)) == pytest.approx(0.64)
    chunks = client.completions.create(model="any", prompt="wet", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "red apple"


def test_text_offsets_begin_after_each_answers_own_prompt(client):
    reply = client.completions.create(model="any", prompt=["wet", "apple"], n=2, logprobs=0)
    offsets = [choice.logprobs.text_offset for choice in reply.choices]
    assert offsets == [[3, 6], [3, 6], [5, 8], [5, 8]]


def test_a_temperature_samples_among_the_labels_by_their_probabilities(client):
    def sampled(seed=0, **settings):
        reply = client.chat.completions.create(**ASK, n=128, seed=seed, logprobs=True, **settings)
        return [
            (c.message.content, sum(s.logprob for s in c.logprobs.content)) for c in reply.choices
        ]

    answers = sampled(temperature=1)
    assert answers == sampled(temperature=1) != sampled(1, temperature=1)
    chances = {"red": 0.16, "red apple": 0.64, "big": 0.2}
    assert {label: round(math.exp(total), 6) for label, total in answers} == chances
    shares = {label: count / 128 for label, count in Counter(a for a, _ in answers).items()}
    assert shares == pytest.approx(chances, abs=0.1)
    for cut in ({"top_p": 0.7}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 0.3}}):
        assert {label for label, _ in sampled(temperature=1, **cut)} == {"red apple"}


@pytest.mark.parametrize(
    "body",
    [
        {"max_tokens": 1},
        {"stop": "app"},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"frequency_penalty": 1},
        {"logit_bias": {"5": 100}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:"}]}]},
        {"messages": [{"role": "user", "content": "apple " * 5000}]},
    ],
    ids=lambda body: next(iter(body)),
)
def test_what_could_not_be_answered_with_a_whole_label_is_refused(client, body):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**ASK | body)
    assert refusal.value.param == next(iter(body))


def test_limits_that_cut_no_label_are_taken(client):
    reply = client.chat.completions.create(**ASK, max_tokens=2, stop=["\n"], presence_penalty=0)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("red apple", 2)


def test_many_clients_wait_for_the_model_at_once(client, odds, monkeypatch):
    everyone, choose = threading.Barrier(40, timeout=60), odds.choose
    monkeypatch.setattr(odds, "choose", lambda choices: (everyone.wait(), choose(choices))[1])
    with ThreadPoolExecutor(40) as pool:
        replies = pool.map(lambda _: client.chat.completions.create(**ASK), range(40))
        assert {reply.choices[0].message.content for reply in replies} == {"red apple"}


def test_a_server_that_fails_is_a_502_without_its_paths(client, odds, monkeypatch):
    def fail(_):
        raise StageError("It failed. See /home/me/serve.log")

    monkeypatch.setattr(odds, "choose", fail)
    with pytest.raises(openai.InternalServerError) as failure:
        client.chat.completions.create(**ASK, stream=True)
    assert (failure.value.status_code, "/home" in failure.value.message) == (502, False)
