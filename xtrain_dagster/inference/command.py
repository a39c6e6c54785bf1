"""The command line that starts vLLM or SGLang on a release, and has it ask for a key."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import JsonValue

from xtrain_dagster.base.record import Stored
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.parsers import REASONING_PARSERS, TOOL_PARSERS, Parser
from xtrain_dagster.inference.standalone import xtrain_key
from xtrain_dagster.programs.table import PROGRAMS
from xtrain_dagster.recipe.release import Serve

BUNDLE = "bundle.json"
MIDDLEWARE = Path(xtrain_key.__file__)
KEY_VARIABLE = xtrain_key.VARIABLE
GUIDANCE = ("--structured-outputs-config", '{"backend": "guidance"}')


class Bundle(Stored):
    """All that serving a release needs besides its weights."""

    FORMAT: ClassVar[int] = 3

    serve: Serve
    served_name: str
    quantized: bool
    trust_remote_code: bool
    chat_template_kwargs: dict[str, JsonValue]
    answering: Answering | None = None
    """A bundle of format 1 has none."""

    def as_stored(self) -> dict[str, Any]:
        """Format 3 keeps an older xtrain from serving a release without its redaction."""
        redacts = self.answering and self.answering.redaction
        return super().as_stored() | ({} if redacts else {"format": 2})


@dataclass(frozen=True)
class Server:
    start: Callable[[Serve, str], list[str]]
    program: str
    image: str
    """With places for the program's `{version}`, and for the cards' `{family}`."""
    half_memory: tuple[str, ...]
    guidance: tuple[str, ...]
    """It then holds to a schema as the gate does. Its default allows endless white space."""

    def image_for(self, gfx_arch: str) -> str:
        """Of the version that xtrain installs, whose parser its commands are tested with."""
        version = PROGRAMS[self.program].packages[0].partition("==")[2]
        family = "mi35x" if gfx_arch == "gfx950" else "mi30x"
        return self.image.format(version=version, family=family)


def server_command(
    bundle: Bundle,
    model: str,
    host: str,
    port: int,
    *,
    float32: bool = False,
    text_only: bool = False,
) -> list[str]:
    """`float32` is for weights of that type, which vLLM would otherwise round to 16 bits.

    `text_only` is for a multimodal model with no processor, which vLLM would otherwise ask for.
    """
    serve = bundle.serve
    command = SERVERS[serve.backend].start(serve, model)
    # One word, so that a name that begins with a dash is not read as a flag.
    command += [f"--served-model-name={bundle.served_name}", "--host", host, "--port", str(port)]
    command += _parser_flag("--tool-call-parser", TOOL_PARSERS, serve.tool_call_parser, serve)
    if bundle.quantized:
        command += ["--quantization", "quark"]
    elif float32 and serve.backend == "vllm-rocm":
        command += ["--dtype", "float32"]
    if text_only and serve.backend == "vllm-rocm":
        command += ["--language-model-only"]
    if bundle.answering and bundle.answering.answer_schema is not None:
        command += SERVERS[serve.backend].guidance
    if bundle.trust_remote_code:
        command += ["--trust-remote-code"]
    if bundle.chat_template_kwargs:
        defaults = json.dumps(bundle.chat_template_kwargs, sort_keys=True)
        command += ["--default-chat-template-kwargs", defaults]
    return command


def keyed(command: list[str], key: str) -> list[str]:
    """With a server that asks for `key`, since any web page can reach a port on loopback.

    Run it with `key` in KEY_VARIABLE, and with the folder of MIDDLEWARE on PYTHONPATH.
    """
    if command[0] == "vllm":
        return [*command, "--middleware", f"{MIDDLEWARE.stem}.{xtrain_key.RequireKey.__name__}"]
    if "sglang.launch_server" in command:
        return [*command, "--api-key", key]
    return command  # The others read it from their environment.


def _vllm(serve: Serve, model: str) -> list[str]:
    command = ["vllm", "serve", model, "--max-model-len", str(serve.max_model_len)]
    command += ["--tensor-parallel-size", str(serve.tensor_parallel)]
    command += _parser_flag("--reasoning-parser", REASONING_PARSERS, serve.reasoning_parser, serve)
    if serve.tool_call_parser in TOOL_PARSERS:
        command += ["--enable-auto-tool-choice"]
    return command


def _sglang(serve: Serve, model: str) -> list[str]:
    command = ["python", "-m", "sglang.launch_server", "--model-path", model]
    command += ["--context-length", str(serve.max_model_len)]
    command += ["--tp-size", str(serve.tensor_parallel)]
    command += _parser_flag("--reasoning-parser", REASONING_PARSERS, serve.reasoning_parser, serve)
    return command


def _parser_flag(flag: str, parsers: dict[str, Parser], chosen: str, serve: Serve) -> list[str]:
    name = parsers[chosen].name_in(serve.backend) if chosen in parsers else None
    return [flag, name] if name else []


SERVERS = {
    "vllm-rocm": Server(
        _vllm,
        "vllm",
        "vllm/vllm-openai-rocm:v{version}",
        ("--gpu-memory-utilization", "0.45"),
        GUIDANCE,
    ),
    "sglang": Server(
        _sglang,
        "sglang",
        "lmsysorg/sglang:v{version}-rocm10-{family}",
        ("--mem-fraction-static", "0.4"),
        ("--grammar-backend", "llguidance"),
    ),
}
