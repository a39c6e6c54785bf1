"""Whether a generation came to its end, and how many tokens it took."""

import json
from typing import Any

FAILED = ("error", "abort", "failed", "cancelled")


def tokens_used(content: bytes, *, streamed: bool) -> int | None:
    """By the server's own count, of prompt and answer. None if the generation failed."""
    try:
        parts = _events(content) if streamed else [json.loads(content)]
        # The Responses API wraps the reply in its last event.
        replies = [part.get("response") or part for part in parts]
        endings = [
            choice.get("finish_reason") for each in replies for choice in each.get("choices") or ()
        ] + [each.get("status") for each in replies]
        if any(each.get("error") or each.get("type") == "error" for each in replies):
            return None
        if any(ending in FAILED for ending in endings):
            return None
        if all(ending in (None, "queued", "in_progress") for ending in endings):
            return None
        total = [each["usage"] for each in replies if each.get("usage")][-1]["total_tokens"]
    except (ValueError, AttributeError, LookupError, TypeError):
        return None
    return total if type(total) is int and total > 0 else None


def is_usage_alone(line: bytes) -> bool:
    """Whether it is a stream's extra event, which a client that did not ask for it may trip on."""
    return any(event.get("usage") and not event.get("choices") for event in _events(line))


def _events(content: bytes) -> list[dict[str, Any]]:
    data = (line[5:].strip() for line in content.splitlines() if line.startswith(b"data:"))
    return [json.loads(each) for each in data if each != b"[DONE]"]
