"""Reading what an endpoint sends back: a chat completion, or an error."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.stages.asking.request import BYTES_PER_TOKEN, Failure, Reply
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest

UNFINISHED = ("length", "max_tokens", "model_length", "abort", "error")
TOO_LONG = re.compile(
    r"(exceed|maximum|longer than|larger than|too long).{0,40}(context|model length)|"
    r"context.(length|size|window|limit).{0,40}exceed|context length (is only|of only)|"
    r"(prompt|input) is too long|input token count.{0,40}exceed|string_above_max_length",
    re.I,
)
FILTERED = re.compile(r"content.(filter|policy|management)|invalid_prompt|usage polic", re.I)
NO_CREDIT = re.compile(r"insufficient.(quota|balance|credit)|credit balance|billing_", re.I)
BAD_GATEWAY = 502


@dataclass(eq=False)
class EndpointError(Exception):
    status: int
    said: str
    """The server's own words and codes."""
    retry_after: float = 0
    may_be_charged: bool = False

    def __str__(self) -> str:
        return self.said

    @property
    def failure(self) -> Failure | None:
        """Where the fault is the one prompt's."""
        if self.status == 413 or (self.status in (400, 422) and TOO_LONG.search(self.said)):
            return "too long"
        return "refused" if self.status in (400, 422) and FILTERED.search(self.said) else None


def error_text(error: object) -> str:
    if not isinstance(error, dict) or "message" not in error:
        return str(error)
    codes = [str(error[name]) for name in ("code", "type", "param") if error.get(name)]
    return f"{error['message']} ({', '.join(codes)})" if codes else str(error["message"])


def read_completion(content: bytes, keyed: KeyedRequest, seconds: float) -> Reply:
    """Raises EndpointError for a body that is none, as a gateway would have."""
    try:
        body = json.loads(content)
        if error := body.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            status = code if isinstance(code, int) and 400 <= code < 600 else BAD_GATEWAY
            raise EndpointError(status, error_text(error))
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, ending = choice["message"], choice.get("finish_reason")
        text, is_refused = _text(message), _is_refused(message) or ending == "content_filter"
        prompt, completion = int(usage.get("prompt_tokens") or 0), _completion_tokens(usage)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        said = "its reply is no chat completion"
        raise EndpointError(BAD_GATEWAY, said, may_be_charged=True) from None
    failure: Failure | None = None
    if is_refused:
        failure = "refused"
    elif ending in UNFINISHED or (ending is None and completion >= keyed.allowance):
        failure = "cut off"
    if prompt > 0:
        return Reply(text, failure, prompt, completion, seconds)
    written = text + str(message.get("reasoning_content") or message.get("reasoning") or "")
    completion = min(len(written.encode(errors="replace")) // BYTES_PER_TOKEN, keyed.allowance)
    prompt = keyed.request.size // BYTES_PER_TOKEN
    return Reply(text, failure, prompt, completion, seconds, is_counted=False)


def _completion_tokens(usage: dict[str, Any]) -> int:
    """Some services count the reasoning, which they charge for, in the total only."""
    rest = int(usage.get("total_tokens") or 0) - int(usage.get("prompt_tokens") or 0)
    return max(int(usage.get("completion_tokens") or 0), rest, 0)


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(p["text"] for p in content if p["type"] in ("text", "output_text"))
    return content + "".join(_call(each["function"]) for each in message.get("tool_calls") or ())


def _call(function: dict[str, Any]) -> str:
    """Arguments that are no JSON stay text, which no reader of calls accepts."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    call = {"name": function["name"], "arguments": arguments}
    return f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>"


def _is_refused(message: dict[str, Any]) -> bool:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return bool(message.get("refusal")) or any(part["type"] == "refusal" for part in parts)
