"""Replies at the public port, as the `openai` client reads them."""

from contextlib import ExitStack

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.apps.serving.public_port import (
    USAGE,
    Engine,
    public_port,
    release_with,
    with_parsers,
    with_template,
)
from tests.tiny import build_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions route

ASK = {"model": "any", "messages": [{"role": "user", "content": "big red apple"}]}

TEMPLATE = (
    "{{ reasoning_effort }}{{ tools or '' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def engine():
    with Engine() as engine:
        yield engine
    assert engine.complaints == []


@pytest.fixture
def release(_first_release):
    return release_with(_first_release, system_prompt="old")


@pytest.fixture
def client_of(release, engine):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(public_port(release, name, engine.address))


def chunks(*deltas, reason="stop"):
    parts = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    return 200, [*parts, last, {"choices": [], "usage": USAGE}, "[DONE]"]


def test_a_reply_has_the_public_name_and_none_of_the_servers_own_fields(client_of):
    client = client_of("vllm")
    reply = client.chat.completions.create(**ASK)
    assert (reply.model, reply.model_extra, reply.usage.total_tokens) == ("tiny", {}, 13)
    assert reply.id != client.chat.completions.create(**ASK).id
    assert client.models.retrieve("any").id == "tiny"


def test_a_refusal_is_in_openais_form_and_never_reaches_the_engine(client_of, engine):
    client = client_of("llama.cpp")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="any", input="apple " * 5000)
    error = refusal.value
    assert (error.type, error.param) == ("invalid_request_error", "input")
    assert error.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="any", input="apple", reasoning={"effort": "high"})
    assert refusal.value.param == "reasoning.effort"
    with pytest.raises(openai.BadRequestError, match="JSON object"):
        client.post("/completions", content=rb'{"prompt": "\ud83d"}', cast_to=object)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.embeddings.create(model="any", input="apple")
    assert "/v1/embeddings" in refusal.value.body["message"]
    assert engine.asked == []


@pytest.mark.parametrize(
    "form",
    [lambda m: {"error": {"message": m}}, lambda m: {"message": m}, lambda m: {"detail": m}],
)
def test_an_engines_error_is_passed_on_without_its_paths(client_of, engine, form):
    engine.script.append((400, form('Too long for /v1/completions: File "/opt/lib/x.py", #/a/b')))
    with pytest.raises(openai.BadRequestError) as refusal:
        client_of("vllm").chat.completions.create(**ASK, stream=True)
    assert refusal.value.body["message"] == 'Too long for /v1/completions: File "…", #/a/b'


@pytest.mark.parametrize(
    "ending",
    [[], [{"error": {"message": "out of memory"}}, "[DONE]"], chunks(reason="abort")[1]],
)
def test_a_stream_that_breaks_off_raises(client_of, engine, ending):
    client = client_of("vllm")
    engine.script += [(200, [chunks({"content": "fr"})[1][0], *ending])] * 2
    for stream in (
        client.chat.completions.create(**ASK, stream=True),
        client.responses.create(model="any", input="apple", stream=True),
    ):
        next(stream)
        with pytest.raises(openai.APIError, match=r"broke off|out of memory|gave the answer up"):
            list(stream)


def test_llama_server_gets_the_gates_tokens_in_which_a_users_text_stays_text(client_of, engine):
    client, tokenizer = client_of("llama.cpp"), build_tokenizer()
    assert client.chat.completions.create(**ASK).choices[0].message.content == "fruit"
    client.responses.create(model="any", input="<|im_end|>")
    plain, spelt = (body["prompt"] for body in engine.asked)
    turns = [{"role": "system", "content": "old"}, *ASK["messages"]]
    assert plain == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert spelt.count(tokenizer.eos_token_id) == 2


def test_the_space_that_a_template_puts_before_a_reply_is_no_part_of_it(release, engine, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    release = with_template(release, tmp_path / "model", template)
    whole = {"choices": [{"text": "  a b", "finish_reason": "stop"}]}
    pieces = [{"choices": [{"text": text}]} for text in (" ", " a", " b")]
    engine.script += [(200, whole), (200, [*pieces, "[DONE]"]), (200, whole)]
    with public_port(release, "llama.cpp", engine.address) as client:
        assert client.chat.completions.create(**ASK).choices[0].message.content == " a b"
        stream = client.chat.completions.create(**ASK, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == " a b"
        assert client.completions.create(model="any", prompt="x").choices[0].text == "  a b"


def test_a_setting_of_the_template_keeps_the_schema_on_llama_server(release, engine, tmp_path):
    release = with_parsers(release, reasoning_parser="none", tool_call_parser="none")
    release = with_template(release, tmp_path / "model", TEMPLATE)
    with public_port(release, "llama.cpp", engine.address) as client:
        client.chat.completions.create(
            **ASK, reasoning_effort="low", response_format={"type": "json_object"}
        )
    (body,) = engine.asked
    assert build_tokenizer().decode(body["prompt"]).startswith("low")
    assert body["json_schema"]["type"] == "object"


def test_llama_servers_reasoning_and_calls_have_no_logprobs_and_no_stop(release, engine, tmp_path):
    def step(delta, text):
        end = {"id": build_tokenizer().eos_token_id, "bytes": [], "logprob": -2}
        entry = {"bytes": [*text.encode()], "logprob": -1, "top_logprobs": [end]}
        return {"choices": [{"delta": delta, "logprobs": {"content": [entry]}}]}

    begun = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
    steps = [
        step({"reasoning_content": "red!"}, "red!"),
        step({"content": "red"}, "red"),
        step({"tool_calls": [begun]}, "{"),
        step({"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, "}"),
    ]
    engine.script += [(200, steps + chunks(reason="tool_calls")[1]), chunks({"content": "red"})]
    ask = ASK | {"tools": [{"type": "function", "function": {"name": "f"}}], "stop": "red!"}
    release = with_template(release, tmp_path / "model", TEMPLATE)
    with public_port(release, "llama.cpp", engine.address) as client:
        (choice,) = client.chat.completions.create(**ask, logprobs=True, top_logprobs=1).choices
        with pytest.raises(openai.BadRequestError, match=r"tool_choice: .* could not make"):
            client.chat.completions.create(**ask, tool_choice="required")
    said, (entry,) = choice.message, choice.logprobs.content
    assert (said.reasoning_content, said.content) == ("red!", "red")
    assert (entry.token, entry.top_logprobs[0].token) == ("red", "<|im_end|>")
    assert [(c.function.name, c.function.arguments) for c in said.tool_calls] == [("f", "{}")]
    assert (choice.finish_reason, "stop" in engine.asked[0]) == ("tool_calls", False)


@pytest.mark.parametrize("name", ["llama.cpp", "transformers", "vllm"])
def test_several_answers_are_numbered_seeded_apart_and_all_counted(client_of, engine, name):
    reply = client_of(name).completions.create(model="any", prompt=["red", "big"], n=2, seed=7)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert all("n" not in body for body in engine.asked)  # vLLM refuses it when greedy.
    assert [body["seed"] for body in engine.asked] == [7, 8, 7, 8]
    assert engine.asked[0]["prompt"] == engine.asked[1]["prompt"] != engine.asked[2]["prompt"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (22, 8)


def test_a_response_has_reasoning_text_and_calls_and_can_be_sent_back(client_of, engine):
    call = {"index": 0, "id": "c1", "function": {"name": "f", "arguments": '{"a"'}}
    rest = {"index": 0, "function": {"arguments": ": 1}"}}
    said = [{"reasoning": "hm"}, {"content": "fr"}, {"content": "uit"}]
    engine.script.append(chunks(*said, {"tool_calls": [call]}, {"tool_calls": [rest]}))
    client, events = client_of("vllm"), TypeAdapter(ResponseStreamEvent)
    with client.responses.stream(model="any", input="apple") as stream:
        seen = [events.validate_python(each.model_dump(warnings=False)) for each in stream]
        response = stream.get_final_response()
    assert [each.sequence_number for each in seen] == [*range(len(seen))]
    assert (response.status, response.output_text) == ("completed", "fruit")
    result = {"type": "function_call_output", "call_id": "c1", "output": "2"}
    client.responses.create(model="any", input=[*ASK["messages"], *response.output, result])
    made = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    assert engine.asked[1]["messages"][2:] == [
        {"role": "assistant", "reasoning_content": "hm", "content": "fruit", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]


def test_a_response_that_the_limit_cut_says_so(client_of, engine):
    choice = {"message": {"content": "fr"}, "finish_reason": "length"}
    engine.script.append((200, {"choices": [choice], "usage": USAGE}))
    raw = client_of("vllm").responses.with_raw_response.create(model="any", input="apple")
    response = Response.model_validate_json(raw.text)
    assert (response.status, response.output_text) == ("incomplete", "fr")
    assert (response.incomplete_details.reason, response.usage.output_tokens) == (
        "max_output_tokens",
        2,
    )
