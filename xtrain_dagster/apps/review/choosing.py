"""Which answers a sheet gets: the least sure first, varied, and without repeats."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import NamedTuple

from xtrain_dagster.apps.review.candidates import RATED_WRONG, SPOT_CHECK
from xtrain_dagster.apps.review.context import ReviewContext
from xtrain_dagster.apps.review.known import KnownPrompts
from xtrain_dagster.apps.review.sheet import Candidate
from xtrain_dagster.apps.review.variety import own_words, pick
from xtrain_dagster.stages.data.wording import fingerprint

MOST_HELD = 10_000
"""The least sure. Without confidences they are a sample, by their hashes."""
LEAST_POOL, POOL_FOR_A_ROW = 1000, 5
LEAST_WORTH = 1e-3
"""So that variety decides among answers with a confidence of 1."""
REPEATS, EXCLUDED = "repeats", "excluded"


class _Ranked(NamedTuple):
    group: tuple[bool, bool, bool]
    """One is used up before the next: rated wrong, the live release's, unsure."""
    confidence: float
    prompt: int
    text: str
    candidate: Candidate


@dataclass
class Chooser:
    context: ReviewContext
    known: KnownPrompts
    left_out: Counter[str] = field(default_factory=Counter)

    def answers(self, candidates: Iterable[Candidate], count: int) -> list[Candidate]:
        held = heapq.nsmallest(MOST_HELD, self._distinct(candidates), lambda each: each[:3])
        own, chosen = own_words([each.text for each in held]), list[_Ranked]()
        judged = [*map(own, self.known.newest_judged)]
        for _, group in groupby(held, lambda each: each.group):
            size = max(LEAST_POOL, POOL_FOR_A_ROW * count)
            while len(chosen) < count and (batch := [*islice(group, size)]):
                if pool := self._storable(batch, {each.prompt for each in chosen}):
                    texts, before = ([own(each.text) for each in some] for some in (pool, chosen))
                    worth = [max(1 - each.confidence, LEAST_WORTH) for each in pool]
                    picked, repeats = pick(texts, worth, count - len(chosen), before, judged)
                    chosen += [pool[at] for at in picked]
                    self.left_out[REPEATS] += repeats
        return [each.candidate for each in chosen]

    def allowed(self, candidates: list[Candidate]) -> list[Candidate]:
        """Redacted, and without those that are excluded."""
        items = [self.context.redacted(each.item) for each in candidates]
        excluded = self.context.excluded(items)
        self.left_out[EXCLUDED] += len(excluded)
        pairs = enumerate(zip(candidates, items, strict=True))
        return [replace(each, item=item) for at, (each, item) in pairs if at not in excluded]

    def _storable(self, batch: list[_Ranked], taken: set[int]) -> list[_Ranked]:
        """Redacting costs more than all else, so only these get it. It may make them repeats."""
        return [*self._distinct(self.allowed([each.candidate for each in batch]), taken)]

    def _distinct(
        self, candidates: Iterable[Candidate], taken: Iterable[int] = ()
    ) -> Iterator[_Ranked]:
        seen = set(taken)
        for each in candidates:
            text, is_rated = self.known.text_of(each.item), each.why == RATED_WRONG
            prompt = fingerprint(text)
            cause = self.known.why_not(each.item, prompt, is_rated_wrong=is_rated)
            if cause or prompt in seen:
                self.left_out[cause or REPEATS] += 1
                continue
            seen.add(prompt)
            is_earlier = not is_rated and each.item.release != self.context.live_number
            group = (not is_rated, is_earlier, each.why == SPOT_CHECK)
            yield _Ranked(group, each.confidence or 0, prompt, text, each)
