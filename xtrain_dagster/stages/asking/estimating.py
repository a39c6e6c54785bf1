"""What some requests would take, without asking any."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from xtrain_dagster.stages.asking.caps import Tally
from xtrain_dagster.stages.asking.request import BYTES_PER_TOKEN, Reply, Request, Spending
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies

REPLY_TOKENS = 256
"""Assumed of a reply that is no label, until the model has written some."""
LABEL_WRAPPING_TOKENS = 6


def estimate_spending(
    requests: Iterable[KeyedRequest], replies: StoredReplies, tally: Tally
) -> Spending:
    """By the real usage of like requests, where some are stored. It allows for no second try."""
    usage = cache(replies.usage)
    seen: set[int] = set()
    repeated = 0
    for keyed in requests:
        if reply := replies.find(keyed):
            tally.add(reply)
            continue
        per_byte, completion = usage(keyed.form) or (1 / BYTES_PER_TOKEN, _assumed(keyed.request))
        expected = Reply(
            prompt_tokens=round(keyed.request.size * per_byte),
            completion_tokens=min(round(completion), keyed.allowance),
            is_new=hash(keyed.key) not in seen,
        )
        repeated += expected.is_new and replies.was_answered_otherwise(keyed)
        seen.add(hash(keyed.key))
        tally.add(expected)
    return replace(tally.spent, is_estimate=True, repeated=repeated)


def _assumed(request: Request) -> float:
    if request.labels:
        return max(map(len, request.labels)) / BYTES_PER_TOKEN + LABEL_WRAPPING_TOKENS
    return REPLY_TOKENS
