"""Reading what an endpoint sends back: a chat completion, or an error."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from xtrain_dagster.stages.asking.request import BYTES_PER_TOKEN, Failure, Reply
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest

FINISHED = (
    *("stop", "stop_sequence", "stop_token", "eos", "eos_token", "end", "end_turn", "normal"),
    *("complete", "completed", "finished", "tool_call", "tool_calls", "tool_use", "function_call"),
)
"""Services have many more words for a reply that is not whole, so any other ending is one."""
AT_THE_LIMIT = ("length", "max_tokens", "max_output_tokens")
WITHHELD = re.compile(r"filter|safety|refus|recitation|sensitive|block|prohibited|guardrail")
TOO_LONG = re.compile(
    r"(exceed|maximum|longer than|larger than|too long).{0,40}(context|model length)|"
    r"context.(length|size|window|limit).{0,40}exceed|context length (is only|of only)|"
    r"(prompt|input) is too long|input token count.{0,40}exceed|string_above_max_length|"
    r"max_new_tokens. must be <=|maximum prompt length|range of input length",
    re.I,
)
FILTERED = re.compile(
    r"content.(filter|policy|management|exists risk)|invalid_prompt|usage polic|"
    r"data.?inspection.?failed",
    re.I,
)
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
        message, ending = choice["message"], (choice.get("finish_reason") or "").lower()
        text, is_refused = _text(message), _is_refused(message) or WITHHELD.search(ending)
        is_full = usage.get("completion_tokens") == keyed.allowance
        prompt, completion = int(usage.get("prompt_tokens") or 0), _completion_tokens(usage)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        said = "its reply is no chat completion"
        raise EndpointError(BAD_GATEWAY, said, may_be_charged=True) from None
    written = text + str(message.get("reasoning_content") or message.get("reasoning") or "")
    is_counted = prompt > 0 and (completion > 0 or not (written or ending in AT_THE_LIMIT))
    if not is_counted:
        prompt = prompt or keyed.request.size // BYTES_PER_TOKEN
        completion = _estimated_tokens(written, ending, keyed.allowance)
    if not ending:  # Tokens that are estimated may be as few as half of the real ones.
        is_full = completion >= (keyed.allowance if is_counted else keyed.allowance / 2)
    reply = Reply(text, None, prompt, completion, seconds, is_counted=is_counted)
    if is_refused:
        return replace(reply, failure="refused")
    if ending and ending not in FINISHED:
        cause = "" if ending in AT_THE_LIMIT else f"its finish_reason was {ending[:40]!r}"
        return replace(reply, failure="cut off", cause=cause)
    # A label or JSON shows by itself whether it is whole.
    is_free_text = not keyed.request.labels and keyed.request.schema is None
    return replace(reply, failure="cut off") if is_full and is_free_text else reply


def _estimated_tokens(written: str, ending: str, allowance: int) -> int:
    if ending in AT_THE_LIMIT and not written:  # All went on reasoning that is not shown.
        return allowance
    by_size = len(written.encode(errors="replace")) // BYTES_PER_TOKEN
    return min(max(by_size, len(written.split())), allowance)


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
