"""The parsers that a release is served with."""

import json
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.parsers import REASONING_PARSERS, TOOL_PARSERS, parser_for
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.recipe.release import Serve

END_OF_REASONING = {"gemma4": "<channel|>", "gpt_oss": "<|channel|>", "mistral": "[/THINK]"}
"""Where it is not `</think>`. vLLM does not start with a parser whose token the model lacks."""


def check_parsers(serve: Serve) -> None:
    if not _reads_calls(serve.tool_call_parser, serve.backend):
        raise UsageError(
            f"serve.tool_call_parser: {serve.backend} has no {serve.tool_call_parser} parser. "
            "Use serve.backend: vllm-rocm."
        )


def with_parsers(serve: Serve, model: Path) -> tuple[Serve, list[str]]:
    """With `auto` decided for the model in this folder, and notices about what could not apply."""
    paths = [model / "chat_template.jinja", *sorted(model.glob("additional_chat_templates/*"))]
    template = "".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())
    reasoning: str = serve.reasoning_parser
    tools: str = serve.tool_call_parser
    notices = []
    if serve.backend == LLAMA_CPP:
        named = {"reasoning_parser": reasoning, "tool_call_parser": tools}
        notices += [
            f"serve.{field}: llama.cpp has no {name} parser, and makes one from the chat template."
            for field, name in named.items()
            if name not in ("auto", "none")
        ]
    if reasoning == "auto":
        reasoning = parser_for(template, REASONING_PARSERS) or "none"
    token = END_OF_REASONING.get(reasoning, "</think>")
    if reasoning != "none" and not _has_token(model, token):
        if serve.reasoning_parser != "auto":
            notices.append(
                f"serve.reasoning_parser: {reasoning} did not apply, "
                f"because the model has no {token} token for it to look for."
            )
        reasoning = "none"
    if reasoning == "none" and serve.reasoning_parser == "auto" and _may_reason(model):
        notices.append(
            f"No reasoning parser of {serve.backend} is known to fit this model, so any reasoning "
            "that it writes stays in the answer's content. If one fits, set serve.reasoning_parser."
        )
    if tools == "auto":
        tools = parser_for(template, TOOL_PARSERS) or "hermes"
    if not _reads_calls(tools, serve.backend):
        notices.append(
            f"{serve.backend} has no parser for this model's tool calls, and returns them as "
            "text. vllm-rocm has one."
        )
        tools = "none"
    chosen = {"reasoning_parser": reasoning, "tool_call_parser": tools}
    return serve.model_copy(update=chosen), notices


def _reads_calls(name: str, backend: str) -> bool:
    return name not in TOOL_PARSERS or TOOL_PARSERS[name].name_in(backend) is not None


def _may_reason(model: Path) -> bool:
    path = model / "tokenizer_config.json"
    parser = json.loads(path.read_bytes()).get("response_template") if path.is_file() else None
    return "reasoning_content" in (parser or {}).get("fields", ())


def _has_token(model: Path, token: str) -> bool:
    vocabulary = model / "tokenizer.json"
    return not vocabulary.exists() or token.encode() in vocabulary.read_bytes()
