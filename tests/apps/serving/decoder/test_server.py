import asyncio
import base64
import io
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import jsonschema
import openai
import pytest
import torch
from PIL import Image

from tests.apps.serving.decoder.running import loaded, running
from tests.families.build import build_family, family_tokenizer
from tests.tiny import build_model
from xtrain_dagster.apps.serving.decoder.choices import ChoiceQueue
from xtrain_dagster.apps.serving.decoder.requests import RequestReader
from xtrain_dagster.inference.decoder_client import DecoderChooser
from xtrain_dagster.inference.engine import Choice, Decoding
from xtrain_dagster.inference.openai_messages import BadRequestError
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.models.tokenizer import CHATML

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The completions route.

CHAT = "/v1/chat/completions"
TURNS = [{"role": "user", "content": "red apple"}]
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": ["fruit", "tool"]}, "sure": {"type": "boolean"}},
    "required": ["topic", "sure"],
}
HELD = {"type": "json_schema", "json_schema": {"name": "topic", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With weights this wide, it writes many different tokens."""
    settings = {"initializer_range": 0.2, "tie_word_embeddings": False}
    with running(build_model(tmp_path_factory.mktemp("wide"), **settings)) as server:
        yield server


def ask(served, **more):
    """The text, its log-probabilities, why it ended and the usage: alike whole and streamed."""
    body = {"model": "tiny", "messages": TURNS, "max_tokens": 12} | more
    reply = served.client.chat.completions.create(**body)
    (whole,) = reply.choices
    *chunks, last = served.client.chat.completions.create(
        **body, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    logprobs = whole.logprobs.content if whole.logprobs else []
    assert "".join(part.delta.content or "" for part in parts) == whole.message.content
    assert [each for part in parts if part.logprobs for each in part.logprobs.content] == logprobs
    assert (parts[-1].finish_reason, last.usage) == (whole.finish_reason, reply.usage)
    return whole.message.content, logprobs, whole.finish_reason, reply.usage


def token(served, text):
    (found,) = served.released.tokenizer.encode(text)
    return found


def in_the_gate(served, decoding):
    return served.engine.generate([served.released.prompt(TURNS)], decoding, lambda _: None)[0]


def test_a_greedy_answer_is_the_gates_and_ends_at_its_limit(served):
    text, _, reason, usage = ask(served)
    assert (text, reason) == (in_the_gate(served, Decoding(12)), "length")
    length = len(served.released.prompt(TURNS))
    assert (usage.prompt_tokens, usage.total_tokens) == (length, length + 12)


def test_a_stop_token_in_the_last_place_is_no_cut(served):
    bias = {token(served, "<|im_end|>"): 100}
    text, _, reason, usage = ask(served, logit_bias=bias, max_tokens=1)
    assert (text, reason, usage.completion_tokens) == ("", "stop", 1)


def test_an_answer_ends_with_the_context(served):
    never = {token(served, "<|im_end|>"): -100}
    turns = [{"role": "user", "content": " apple" * 100}]
    assert ask(served, messages=turns, logit_bias=never, max_tokens=999)[3].total_tokens == 128


def test_logprobs_are_the_models_own_and_their_bytes_spell_the_text(served):
    text, logprobs, _, _ = ask(served, logprobs=True, top_logprobs=3)
    assert bytes(b for each in logprobs for b in each.bytes).decode(errors="replace") == text
    ids = [*served.released.prompt(TURNS)]
    assert len(logprobs) == 12
    for each in logprobs:
        best = served.engine.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(3)
        found = [top.logprob for top in each.top_logprobs]
        assert found == pytest.approx(best.values.tolist(), abs=1e-4)
        assert (each.logprob, each.bytes) == (found[0], each.top_logprobs[0].bytes)
        ids.append(int(best.indices[0]))


def test_a_seed_repeats_a_sample_and_a_narrow_filter_leaves_the_greedy_answer(served):
    greedy, first = ask(served)[0], ask(served, temperature=1, seed=1)[0]
    assert len({greedy, first, ask(served, temperature=1, seed=-2)[0]}) == 3
    for narrow in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-40}):
        assert ask(served, extra_body={"temperature": 1} | narrow)[0] == greedy
    unseeded = {"model": "tiny", "messages": TURNS, "max_tokens": 12, "temperature": 2}
    one, other = (served.client.chat.completions.create(**unseeded).choices for _ in range(2))
    assert one != other


def test_the_penalties_are_openais(served):
    bias = {token(served, " apple"): 100, token(served, " plum"): 100}

    def gaps(**penalties):
        asked = {"logit_bias": bias, "logprobs": True, "top_logprobs": 2, "max_tokens": 2}
        first, second = ask(served, **asked, **penalties)[1]
        chances = {top.token: top.logprob for top in second.top_logprobs}
        return chances.pop(first.token) - chances.popitem()[1]

    assert gaps() - gaps(frequency_penalty=0.5, presence_penalty=1) == pytest.approx(1.5, abs=1e-3)


def test_a_stop_string_is_left_out_even_across_tokens(served):
    bias = {token(served, " apple"): 100}
    text, logprobs, reason, usage = ask(served, logit_bias=bias, stop="le ap", logprobs=True)
    assert (text, len(logprobs), reason, usage.completion_tokens) == (" app", 1, "stop", 2)
    assert ask(served, logit_bias=bias, stop=["", "le!"], max_tokens=2)[0] == " apple apple"


def test_a_schema_holds_as_in_the_gate_and_when_sampling(served):
    text, logprobs, reason, _ = ask(
        served, response_format=HELD, max_tokens=99, logprobs=True, top_logprobs=20
    )
    assert (text, reason) == (in_the_gate(served, Decoding(99, schema=held_schema(SCHEMA))), "stop")
    assert sum(math.exp(top.logprob) for top in logprobs[0].top_logprobs) == pytest.approx(1)
    sampled = ask(served, response_format=HELD, max_tokens=110, temperature=1, seed=0)[0]
    for each in (text, sampled):
        jsonschema.validate(json.loads(each), SCHEMA)
    closing = {token(served, "}"): 100}
    assert ask(served, response_format={"type": "json_object"}, logit_bias=closing)[0] == "{}"


def test_a_completion_has_the_older_form_of_logprobs(served):
    body = {"model": "tiny", "max_tokens": 2, "logit_bias": {token(served, " plum"): 100}}
    (whole,) = served.client.completions.create(prompt="red", logprobs=0, **body).choices
    assert (whole.text, whole.logprobs.tokens) == (" plum plum", [" plum"] * 2)
    assert whole.logprobs.text_offset == [3, 8]
    assert whole.logprobs.top_logprobs[0] == {" plum": pytest.approx(0)}
    chunks = served.client.completions.create(prompt=[token(served, "red")], stream=True, **body)
    assert [chunk.choices[0].text for chunk in chunks] == [" plum", " plum", ""]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": [{"role": "user", "content": " apple" * 200}]}, "the model reads 128"),
        ({"messages": [{"content": "apple"}]}, "lacks 'role'"),
        ({"messages": []}, "at least one turn"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "token ids from 0"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": HELD, "tools": [{"function": {"name": "f"}}]}, "rule out every call"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot be asked"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
    ],
)
def test_a_bad_request_gets_400_even_if_streamed(served, change, words):
    with pytest.raises(openai.BadRequestError, match=words):
        served.client.chat.completions.create(
            model="tiny", messages=TURNS, stream=True, extra_body=change
        )


def test_it_asks_for_its_key(served):
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").completions.create(model="", prompt="red")


def test_a_client_that_leaves_ends_its_answer(served, monkeypatch):
    forward, calls, has_left = served.engine.model.forward, [], threading.Event()

    def slowly(*arguments, **options):
        calls.append(None)
        has_left.wait(30 if len(calls) > 1 else 0)
        threading.Event().wait(0.01)
        return forward(*arguments, **options)

    monkeypatch.setattr(served.engine.model, "forward", wraps(forward)(slowly))
    body = {"model": "tiny", "prompt": "red", "logit_bias": {token(served, " plum"): 100}}
    with served.client.completions.create(**body, stream=True) as stream:
        next(stream)
    has_left.set()
    served.client.completions.create(**body, max_tokens=1)
    assert len(calls) < 127


def test_it_chooses_as_the_gate_does(served):
    choices = [Choice(served.released.prompt(TURNS), (5, 9, 300)), Choice((7, 8), (1, 2))]
    assert DecoderChooser(served.url).choose(choices) == served.engine.choose(choices)


def test_choices_that_wait_share_a_call_and_a_bad_one_fails_alone():
    calls, is_free = [], threading.Event()

    class Engine:
        def choose(self, choices):
            calls.append(len(choices))
            return [[1 / choice.prompt[0]] for choice in choices]

    async def together(numbers):
        is_free.clear()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(is_free.wait)
            queue = ChoiceQueue(Engine(), thread)
            asked = (queue.choose([Choice((n,), ())]) for n in numbers)
            results = asyncio.gather(*asked, return_exceptions=True)
            await asyncio.sleep(0)
            is_free.set()
            return await results

    assert (asyncio.run(together([1, 2, 4])), calls) == ([[[1]], [[0.5]], [[0.25]]], [3])
    good, bad = asyncio.run(together([2, 0]))
    assert (good, type(bad)) == ([[0.5]], ZeroDivisionError)


def prompt_of(folder, variables=None, **body):
    released, engine = loaded(folder, variables)
    question, _ = RequestReader(released, engine, 4096).read(CHAT, {"messages": TURNS} | body)
    return question.prompt


def test_text_gets_the_tokens_that_were_scored_and_no_bos_from_the_processor(tmp_path):
    (build_family(tmp_path, "gemma3") / "chat_template.jinja").write_text(CHATML)
    text = "<|im_start|>user\nred apple<|im_end|>\n<|im_start|>assistant\n"
    expected = family_tokenizer("gemma3").encode(text, add_special_tokens=False)
    assert [*prompt_of(tmp_path)] == expected


def test_without_a_processor_text_is_served_and_an_image_is_refused(tmp_path):
    for path in build_family(tmp_path, "mistral3").glob("*processor_config.json"):
        path.unlink()
    assert "red apple" in family_tokenizer("mistral3").decode(prompt_of(tmp_path))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(BadRequestError, match="reads only text"):
        prompt_of(tmp_path, messages=[{"role": "user", "content": [image]}])


def test_an_image_reaches_the_model(tmp_path):
    def chance(client, colour):
        Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        reply = client.chat.completions.create(
            model="tiny", messages=turns, max_tokens=4, logprobs=True
        )
        return reply.choices[0].logprobs.content[0].logprob

    settings = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    (build_family(tmp_path, "gemma3") / "preprocessor_config.json").write_text(json.dumps(settings))
    with running(tmp_path, 4096) as server:
        projector = server.engine.model.model.multi_modal_projector
        torch.nn.init.eye_(projector.mm_input_projection_weight)  # It starts as zeros.
        assert chance(server.client, "red") == chance(server.client, "red")
        assert chance(server.client, "red") != chance(server.client, "blue")


def test_every_part_of_a_request_reaches_the_prompt(tmp_path):
    call = {"type": "function", "function": {"name": "weigh", "arguments": '{"fruit": "plum"}'}}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": part} for part in ("app", "le")]},
        {"role": "assistant", "content": "beside", "reasoning": "musing", "tool_calls": [call]},
        {"role": "tool", "content": "heavy"},
    ]
    tools = [{"function": {"description": "d", "name": "f"}, "type": "function"}]
    folder, decode = build_family(tmp_path, "qwen3"), family_tokenizer("qwen3").decode
    text = decode(prompt_of(folder, {"enable_thinking": False}, messages=turns, tools=tools))
    for part in ("app\nle", "musing", "beside", '"arguments": {"fruit": "plum"}', "heavy"):
        assert part in text
    assert '{"type": "function", "function": {"name": "f", "description": "d"}}' in text
    assert text.endswith("</think>\n\n")
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert decode(prompt_of(folder, {"enable_thinking": False}, **own)).endswith("assistant\n")
