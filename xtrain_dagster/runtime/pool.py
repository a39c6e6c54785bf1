"""Which of a machine's cards train, and which serve."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.processes import setting_variables
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.cards.card import Card
from xtrain_dagster.runtime.leases import Wish, leased

POOL = "XTRAIN_GPUS"


def training_pool(cards: list[Card]) -> list[Card]:
    """`XTRAIN_GPUS=0-5,7` counts the cards that the visibility variables allow, from 0."""
    if not (text := os.environ.get(POOL, "").strip()):
        return cards
    chosen: set[int] = set()
    for part in filter(None, re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text))):
        span = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not numbers:
            chosen.clear()
            break
        chosen.update(numbers)
    if not chosen:
        raise UsageError(f"{POOL}={text} is not a list of cards. Write it as 0,1 or 0-5,7.")
    if max(chosen) >= len(cards):
        there = f"the visible ones are 0 to {len(cards) - 1}" if cards else "none is visible"
        raise UsageError(f"{POOL}={text} names card {max(chosen)}, and {there}. Change {POOL}.")
    return [cards[number] for number in sorted(chosen)]


@contextmanager
def serving_on(
    device: Device, count: int, purpose: str, minutes: float, log: Callable[[str], None]
) -> Iterator[None]:
    """Hold cards for this process and its children: outside the training pool, if there are any."""
    visible = detection.cards()
    if not (cards := detection.alike(visible, device)[::-1]):
        yield
        return
    if len(cards) < count:
        raise UsageError(
            f"serve.tensor_parallel is {count}, and this machine has {len(cards)} × {device.name}. "
            "Lower it and run the recipe again."
        )
    pool = training_pool(visible)
    spare = [card for card in cards if card not in pool]
    if len(spare) < count:
        spare += [card for card in cards if card in pool]
    wish = Wish(spare, count, purpose, lasting=True)
    with leased(wish, minutes, log) as variables, setting_variables(variables):
        yield
