"""Whether a generation came to its end, and how many tokens it took."""

from collections.abc import Sequence

from xtrain_dagster.inference.process import Json

FAILED = ("error", "abort")


def tokens_used(parts: Sequence[Json]) -> int | None:
    """By the server's own count, of prompt and answer. None if the generation failed."""
    endings = [choice.get("finish_reason") for part in parts for choice in part["choices"]]
    if not any(endings) or any(ending in FAILED for ending in endings):
        return None
    total = (parts[-1]["usage"] or {}).get("total_tokens")
    return total if type(total) is int and total > 0 else None
