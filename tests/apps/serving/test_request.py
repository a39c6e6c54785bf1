"""What an engine is sent for a client's request, and what is refused."""

import json
from dataclasses import replace

import pytest

from tests.apps.serving.public_port import release_with, with_parsers
from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import CHAT, COMPLETIONS, ENGINES, RESPONSES
from xtrain_dagster.apps.serving.relay import engine_bodies
from xtrain_dagster.apps.serving.request import ClientReader
from xtrain_dagster.inference.schemas.held import held_schema

ASK = {"role": "user", "content": "apple"}
LEAST = {CHAT: {"messages": [ASK]}, COMPLETIONS: {"prompt": "apple"}, RESPONSES: {"input": "apple"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
NAMED = {"type": "function", "function": {"name": "g"}}
NO_CALLS, REASONS = {"tool_call_parser": "none"}, {"reasoning_parser": "qwen3"}
TEMPLATE = "{{ messages }}{{ tools }}{{ enable_thinking }}{{ reasoning_effort }} style"


@pytest.fixture
def sent(_first_release, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 1.1}')
    release = release_with(_first_release, system_prompt="Sort it.", max_new_tokens=4)
    release = replace(release, weights=release.weights.model_copy(update={"folder": tmp_path}))

    def sent(route=CHAT, engine="vllm", release=release, **body):
        request = ClientReader(release, engine).read(route, LEAST[route] | body)
        return engine_bodies(request, engine, 64)[0]

    sent.release, sent.plain = release, release_with(_first_release)
    return sent


def system(text, role="system"):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    ("route", "body", "before"),
    [
        (CHAT, {}, [system("Sort it.")]),
        (CHAT, {"messages": [system("Mine."), ASK]}, [system("Mine.")]),
        (CHAT, {"messages": [system("Mine.", "developer"), ASK]}, [system("Mine.")]),
        (CHAT, {"messages": [system(""), ASK]}, []),
        (CHAT, {"messages": [system([{"type": "text", "text": ""}]), ASK]}, []),
        (RESPONSES, {"instructions": None}, [system("Sort it.")]),
        (RESPONSES, {"instructions": "Mine."}, [system("Mine.")]),
        (RESPONSES, {"instructions": ""}, []),
        (RESPONSES, {"input": [system("Mine.", "developer"), ASK]}, [system("Mine.")]),
    ],
)
def test_the_releases_system_prompt_is_only_for_a_request_without_one(sent, route, body, before):
    assert sent(route, **body)["messages"] == [*before, ASK]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("route", LEAST)
def test_decoding_is_the_gates_unless_the_client_says_otherwise(sent, route, engine):
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    gates = {"temperature": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1.1, "max_tokens": 5}
    gates["top_k"] = -1 if engine == "sglang" else 0
    assert sent(route, engine, temperature=None, **{limit: None}).items() >= gates.items()
    own = {"temperature": 0.7, "repetition_penalty": 1}
    expected = gates | own | {"max_tokens": 9}
    assert sent(route, engine, **own, **{limit: 9}).items() >= expected.items()


@pytest.mark.parametrize("route", LEAST)
def test_the_releases_schema_is_the_default_format(sent, route):
    answering = sent.release.answering.model_copy(update={"answer_schema": held_schema(SCHEMA)})
    bundle = sent.release.bundle.model_copy(update={"answering": answering})
    release, text = replace(sent.release, bundle=bundle), {"type": "text"}
    held = sent(route, release=release)["response_format"]["json_schema"]["schema"]
    assert held["required"] == ["a"]
    own = {"text": {"format": text}} if route == RESPONSES else {"response_format": text}
    assert "response_format" not in sent(route, release=release, **own)
    assert "response_format" not in sent(release=release, tools=TOOLS)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"model": "x", "stream": False, "n": 1, "user": "u", "store": False, "stop": None}),
        (CHAT, {"frequency_penalty": 0.0, "logprobs": False, "top_logprobs": 0, "logit_bias": {}}),
        (CHAT, {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}),
        (CHAT, {"stream": True, "stream_options": {"include_usage": True}, "metadata": {"a": "b"}}),
        (CHAT, {"max_completion_tokens": 1000, "modalities": ["text"], "service_tier": "auto"}),
        (COMPLETIONS, {"prompt": ["a"], "best_of": 1, "echo": False, "seed": None, "top_p": 1}),
        (RESPONSES, {"include": [], "tools": [], "store": False, "truncation": "disabled"}),
        (RESPONSES, {"text": {"format": {"type": "text"}}, "reasoning": {"effort": None}}),
    ],
)
def test_what_clients_send_by_default_is_taken(sent, route, engine, body):
    idle = {"user", "store", "metadata", "tools", "best_of", "include", "text", "modalities"}
    assert sent(route, engine, **body).keys().isdisjoint(idle)


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


@pytest.mark.parametrize(
    ("route", "engines", "body"),
    [
        (CHAT, ENGINES, {"temprature": 1}),
        (CHAT, ENGINES, {"temperature": "0"}),
        (CHAT, ENGINES, {"temperature": True}),
        (CHAT, ENGINES, {"max_tokens": 0}),
        (CHAT, ENGINES, {"stream": 1}),
        (CHAT, ENGINES, {"stop": [1]}),
        (CHAT, ENGINES, {"logit_bias": {"apple": 1}}),
        (CHAT, ENGINES, {"stream_options": {"include_all": True}}),
        (CHAT, ENGINES, {"store": True}),
        (CHAT, ENGINES, {"top_logprobs": 2}),
        (CHAT, ENGINES, {"functions": [{"name": "f"}]}),
        (CHAT, ENGINES, {"lora_path": "x"}),
        (CHAT, ENGINES, {"id_slot": 0}),
        (CHAT, ENGINES, {"chat_template": "x"}),
        (CHAT, ENGINES, {"chat_template_kwargs": {"style": "x"}}),
        (CHAT, ENGINES, {"chat_template_kwargs": {"messages": []}}),
        (CHAT, ENGINES, {"messages": None}),
        (CHAT, ENGINES, {"messages": []}),
        (CHAT, ENGINES, {"messages": [system("Alone.")]}),
        (CHAT, ENGINES, {"messages": [{"role": "robot", "content": "x"}]}),
        (CHAT, ENGINES, {"messages": [{"role": "user", "content": 5}]}),
        (CHAT, ENGINES, {"messages": image("picture.png")}),
        (CHAT, ["llama.cpp"], {"messages": image("data:image/png;base64,AAAA")}),
        (CHAT, ENGINES, {"tools": [{"type": "web_search"}]}),
        (CHAT, ENGINES, {"tool_choice": "required"}),
        (CHAT, ENGINES, {"tool_choice": NAMED, "tools": TOOLS[:1]}),
        (CHAT, ["transformers"], {"tool_choice": "required", "tools": TOOLS}),
        (CHAT, ["transformers"], {"parallel_tool_calls": False, "tools": TOOLS}),
        (CHAT, ENGINES, {"response_format": {"type": "json_object"}, "tools": TOOLS}),
        (CHAT, ENGINES, {"response_format": {"type": "json_schema"}}),
        (CHAT, ENGINES, {"response_format": schema_format({"type": "array", "uniqueItems": True})}),
        (CHAT, ENGINES, {"ignore_eos": True, "response_format": {"type": "json_object"}}),
        (CHAT, ["llama.cpp"], {"ignore_eos": True, "tools": TOOLS}),
        (CHAT, ["llama.cpp", "transformers"], {"min_tokens": 2}),
        (COMPLETIONS, ["llama.cpp", "transformers"], {"echo": True}),
        (COMPLETIONS, ENGINES, {"best_of": 2}),
        (COMPLETIONS, ENGINES, {"prompt": []}),
        (RESPONSES, ENGINES, {"previous_response_id": "resp_1"}),
        (RESPONSES, ENGINES, {"truncation": "auto"}),
        (RESPONSES, ENGINES, {"max_tokens": 5}),
        (RESPONSES, ENGINES, {"input": [{"type": "item_reference", "id": "x"}]}),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_what_would_be_ignored_is_refused_by_its_name(sent, route, engines, body):
    for engine in engines:
        with pytest.raises(RequestError) as refusal:
            sent(route, engine, **body)
        assert (refusal.value.status, refusal.value.param) == (400, next(iter(body)))


def test_tools_and_settings_need_a_template_that_reads_them(sent):
    variables = sent(reasoning_effort="low", chat_template_kwargs={"enable_thinking": True})
    assert variables["chat_template_kwargs"] == {"enable_thinking": True, "reasoning_effort": "low"}
    plain = sent.plain
    idle = sent(release=plain, reasoning_effort="none", tools=TOOLS, tool_choice="none")
    assert idle == sent(release=plain)
    for body in ({"tools": TOOLS}, {"reasoning_effort": "low"}):
        with pytest.raises(RequestError, match="chat template"):
            sent(release=plain, **body)


@pytest.mark.parametrize(
    ("parsers", "route", "engines", "body"),
    [
        (NO_CALLS, CHAT, ["llama.cpp", "vllm"], {"tool_choice": "required", "tools": TOOLS}),
        (NO_CALLS, RESPONSES, ["llama.cpp", "vllm"], {"tool_choice": NAMED, "tools": TOOLS}),
        (NO_CALLS, CHAT, ENGINES, {"parallel_tool_calls": False, "tools": TOOLS}),
        (REASONS, COMPLETIONS, ["vllm"], {"response_format": schema_format(SCHEMA)}),
    ],
)
def test_what_the_releases_parsers_would_undo_is_refused(sent, parsers, route, engines, body):
    for engine in engines:
        with pytest.raises(RequestError) as refusal:
            sent(route, engine, with_parsers(sent.release, **parsers), **body)
        assert (refusal.value.status, refusal.value.param) == (400, next(iter(body)))


def test_a_limit_is_one_that_the_engine_reads_as_the_rest_of_the_context(sent):
    assert sent(release=sent.plain)["max_tokens"] == 64
    pictured = {"engine": "sglang", "messages": image("data:image/png;base64,AAAA")}
    assert "max_tokens" not in sent(**pictured, max_tokens=64)
    assert sent(**pictured, max_tokens=9)["max_tokens"] == 9


def test_a_named_tool_is_the_only_one_that_llama_server_may_call(sent):
    assert sent(tools=TOOLS, tool_choice={"type": "function", "name": "g"})["tool_choice"] == NAMED
    body = sent(engine="llama.cpp", tools=TOOLS, tool_choice=NAMED)
    assert (body["tools"], body["tool_choice"]) == (TOOLS[1:], "required")
