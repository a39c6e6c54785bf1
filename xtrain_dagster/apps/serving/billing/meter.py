"""Whether a generation came to its end, and how many tokens it took."""

from collections.abc import Sequence

from xtrain_dagster.inference.process import Json


def tokens_used(parts: Sequence[Json]) -> int | None:
    """By the server's own count, of prompt and answer. None if the generation failed."""
    if not any(choice.get("finish_reason") for part in parts for choice in part["choices"]):
        return None
    total = (parts[-1]["usage"] or {}).get("total_tokens")
    return total if type(total) is int and total > 0 else None
