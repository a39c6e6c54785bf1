"""A request with a bound on its tokens, so that it can be priced before it is answered."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.releases.released import Released

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
PROMPT_FIELDS = ("messages", "prompt", "suffix", "input", "instructions", "tools")
LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# The servers take many more. Some add prompt or output that the price would not cover.
OTHER_FIELDS = """model stream stream_options n temperature top_p top_k min_p seed stop user
    frequency_penalty presence_penalty repetition_penalty logit_bias logprobs top_logprobs
    response_format text tool_choice parallel_tool_calls reasoning reasoning_effort
    chat_template_kwargs metadata store""".split()  # noqa: SIM905
MOST_CHARACTERS_IN_A_TOKEN = 64


class UnpricedError(Exception):
    """The request cannot be priced. The message is for the client."""


@dataclass(frozen=True)
class PricedRequest:
    body: dict[str, Any]
    """For the model's server."""
    most_tokens: int
    wants_usage: bool


class Pricer:
    def __init__(self, release: Released) -> None:
        from transformers import AutoTokenizer

        self.bundle = release.bundle
        self.tokenizer = AutoTokenizer.from_pretrained(
            release.weights.folder, trust_remote_code=self.bundle.trust_remote_code
        )

    def price(self, route: str, request: dict[str, Any], default_limit: int) -> PricedRequest:
        body = {name: value for name, value in request.items() if value is not None}
        if unknown := sorted(body.keys() - {*PROMPT_FIELDS, *LIMIT_FIELDS, *OTHER_FIELDS}):
            raise UnpricedError(f"A paid request cannot use {unknown[0][:80]}.")
        if body.get("n", 1) != 1:
            raise UnpricedError("A paid request gets one answer, so n must be 1.")
        longest = self.bundle.serve.max_model_len
        if len(json.dumps(body)) > MOST_CHARACTERS_IN_A_TOKEN * longest:
            raise UnpricedError(f"The request is longer than the model's {longest} tokens.")
        prompt = self._prompt_tokens(route, body)
        limits = [body.pop(name) for name in LIMIT_FIELDS if name in body]
        if any(type(limit) is not int or limit < 1 for limit in limits):
            raise UnpricedError("The most tokens to generate must be a whole number above 0.")
        limit = min([*(limits or [default_limit]), longest - prompt])
        if limit < 1:
            raise UnpricedError(f"The prompt has {prompt} tokens, and the model reads {longest}.")
        body["max_output_tokens" if route == RESPONSES else "max_tokens"] = limit
        options = body.get("stream_options")
        wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        if body.get("stream") and route != RESPONSES:
            body["stream_options"] = {"include_usage": True}
        return PricedRequest(body, prompt + limit, wants_usage or route == RESPONSES)

    def _prompt_tokens(self, route: str, body: dict[str, Any]) -> int:
        variables, prompt = body.get("chat_template_kwargs", {}), body.get("prompt", "")
        reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters
        if not isinstance(variables, dict) or variables.keys() & reserved.keys():
            raise UnpricedError("chat_template_kwargs may hold only the template's own variables.")
        if route == COMPLETIONS and not isinstance(prompt, str):
            raise UnpricedError("A paid request has one prompt, as text.")
        try:
            if route == COMPLETIONS:
                return len(self.tokenizer.encode(prompt + body.get("suffix", "")))
            text = self.tokenizer.apply_chat_template(
                _messages(route, body),
                tools=body.get("tools"),
                tokenize=False,
                add_generation_prompt=True,
                **{**self.bundle.chat_template_kwargs, **variables},
            )
            return len(self.tokenizer.encode(text, add_special_tokens=False))
        except Exception:  # A template may raise anything, over forms that a server first converts.
            as_sent = [body[name] for name in PROMPT_FIELDS if name in body]
            text = json.dumps([as_sent, variables], ensure_ascii=False)
            return len(self.tokenizer.encode(text.encode(errors="replace").decode()))


def _messages(route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
    """Raises unless each is a plain turn: a template may skip what else a server would read."""
    messages = body["messages" if route == CHAT else "input"]
    if route == RESPONSES:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        system = body.get("instructions")
        messages = [{"role": "system", "content": system}, *turns] if system else [*turns]
    for message in messages:
        is_turn = message["role"] and message.get("type") in (None, "message")
        if not is_turn or not isinstance(message.get("content") or "", str):
            raise TypeError("it is not a plain turn")
    return list(messages)
