"""All that xtrain says to vLLM and SGLang, read by their own code: make test-parsers"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.apps.serving.test_readiness import WITH_TOOLS
from xtrain_dagster.apps.serving.parameters import (
    BOOKKEEPING,
    CHAT,
    COMPLETIONS,
    PARAMETERS,
    effective,
)
from xtrain_dagster.apps.serving.readiness import probe_request
from xtrain_dagster.apps.serving.relay import engine_bodies
from xtrain_dagster.apps.serving.request import GREEDY, ModelRequest
from xtrain_dagster.inference.command import SERVERS, Bundle, keyed, server_command
from xtrain_dagster.inference.engine import Decoding
from xtrain_dagster.inference.parsers import REASONING_PARSERS, TOOL_PARSERS
from xtrain_dagster.inference.programs import environment_of
from xtrain_dagster.inference.schemas.held import ANY_OBJECT
from xtrain_dagster.inference.served_choosers import sglang_request
from xtrain_dagster.inference.vllm_engine import (
    VllmSettings,
    choices_request,
    generation_request,
    likelihood_request,
)
from xtrain_dagster.recipe.release import Serve

pytestmark = pytest.mark.parsers

SCRIPT = Path(__file__).with_name("own_parsers.py")
NAME = "-it's_a name"


def bundles(backend):
    parsers = zip(itertools.cycle([*REASONING_PARSERS, "none"]), [*TOOL_PARSERS, "none"])
    for (reasoning, tools), on in itertools.product(parsers, (False, True)):
        yield Bundle(
            serve=Serve(backend=backend, reasoning_parser=reasoning, tool_call_parser=tools),
            served_name=NAME,
            quantized=on,
            trust_remote_code=on,
            chat_template_kwargs={"enable_thinking": False} if on else {},
        )


def scoring():
    settings = VllmSettings(Path("model"), "bfloat16", 8, 2, 4096, trust_remote_code=True)
    sampling = {"do_sample": True, "top_p": 0.9, "top_k": 5, "repetition_penalty": 1.1}
    return [
        settings.command(8000),
        generation_request((1, 2), Decoding(8, until=tuple("abcde")), [2]),
        generation_request((1, 2), Decoding(8, sampling=sampling), [2]),
        generation_request((1, 2), Decoding(8, schema=ANY_OBJECT), [2]),
        likelihood_request((1, 2, 3)),
        choices_request((1, 2, 3), [7, 5]),
    ]


def relayed(engine):
    """With every parameter that the front passes on to it."""
    schema = {"name": "answer", "strict": True, "schema": {"type": "object"}}
    common = GREEDY | {
        "stream": True,
        "seed": 1,
        "stop": ["a"],
        "n": 1,
        "max_tokens": 8,
        "min_tokens": 1,
        "frequency_penalty": 1,
        "presence_penalty": 1,
        "repetition_penalty": 1.1,
        "logit_bias": {"1": 1},
        "stop_token_ids": [1],
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
    chat = probe_request(WITH_TOOLS, NAME) | {
        "logprobs": True,
        "top_logprobs": 2,
        "max_completion_tokens": 8,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True},
    }
    held = {"response_format": {"type": "json_schema", "json_schema": schema}}
    completion = {"prompt": [[1, 2], [3]], "logprobs": 2, "echo": True}
    for route, own in ((CHAT, chat), (COMPLETIONS, completion)):
        body = effective(route, common | held | own, engine)
        taken = {name for name, each in PARAMETERS[route].items() if engine in each.engines}
        assert taken - body.keys() == BOOKKEEPING.keys()
        yield from engine_bodies(ModelRequest(route, {}, body), engine, 64)


@pytest.mark.parametrize("backend", SERVERS)
def test_the_servers_own_parser_takes_every_command_and_request(backend, tmp_path):
    server, every = SERVERS[backend], list(bundles(backend))
    commands = [server_command(bundle, "model", "127.0.0.1", 8123) for bundle in every]
    others = [[*commands[0], *server.half_memory], probe_request(WITH_TOOLS, NAME)]
    others += [keyed(commands[0], "key")]
    others += [server_command(every[0], "model", "127.0.0.1", 8123, float32=True, text_only=True)]
    others += [[*commands[0], "--log-level", "warning"]] if backend == "sglang" else []
    others += scoring() if server.program == "vllm" else [sglang_request((1, 2), (7, 5))]
    others += relayed(server.program)
    wrong = [[*commands[0], "--no-such-flag"], [*commands[0], "--reasoning-parser", "deepseek.r1"]]

    source, target = tmp_path / "in.json", tmp_path / "out.json"
    source.write_text(json.dumps([*commands, *others, *wrong]))
    environment = environment_of(Path(sys.executable)) | {"PYTHONPATH": os.environ["PARSERS"]}
    command = [sys.executable, "-P", SCRIPT, server.program, source, target]
    subprocess.run(command, env=environment, check=True)
    read = json.loads(target.read_text())

    assert [each for each in read[: -len(wrong)] if "error" in each or each.get("unknown")] == []
    assert all("error" in each for each in read[-len(wrong) :])
    for bundle, parsed in zip(every, read, strict=False):
        assert (parsed.get("model_tag") or parsed["model_path"], parsed["port"]) == ("model", 8123)
        assert parsed["served_model_name"] in (NAME, [NAME])
        assert parsed["quantization"] == ("quark" if bundle.quantized else None)
        assert (parsed["default_chat_template_kwargs"] or {}) == bundle.chat_template_kwargs
