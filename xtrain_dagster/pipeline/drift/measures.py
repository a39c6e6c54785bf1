"""The two measures of drift. Each needs a large effect, and two intervals that do not meet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xtrain_dagster.base.record import Record

THRESHOLDS = (0.5, 0.7, 0.9, 0.95)
"""Of those at which a gate's report counts its held-out items."""
LEAST_FALL = 0.03
"""How far under a threshold an answer must be. The gate's folds have calibrations of their own."""
MORE_UNSURE = 0.1
ODDS_RATIO, LEAST_MOVE = 2.5, 0.02


class Bar(NamedTuple):
    """The chance that each interval leaves out on a side, for all thresholds or labels together."""

    traffic: float
    """Traffic is looked at again and again, and each look may be unlucky."""
    reference: float
    """The release's own figures are drawn only once."""
    effect: float
    """The part of the effect sizes above that is needed."""


ALARM = Bar(traffic=1e-5, reference=0.02, effect=1)
RECOVERY = Bar(traffic=0.25, reference=0.25, effect=0.5)
"""Traffic has recovered when not even this finds drift, so that the alerts do not flap."""


@dataclass(frozen=True)
class HeldOut:
    items: int
    under: Mapping[float, float]
    """The share of them whose confidence is under each threshold."""


@dataclass(frozen=True)
class ExpectedShares:
    """How often the release would give each label, were traffic like its training data."""

    shares: Mapping[str, float]
    rows: float
    """They are as sure as the shares of so many rows."""
    slack: float = 0
    """The release's error rate, where it is not known which labels its mistakes go to."""


class Fall(Record):
    threshold: float
    share: float
    """Of the prompts, those whose confidence is under the threshold."""
    held_out_share: float


class Moved(Record):
    label: str
    share: float
    expected: float


def falls(confidences: Sequence[float], held_out: HeldOut, bar: Bar) -> list[Fall]:
    """The largest first."""
    found, count = [], len(confidences)
    for threshold, before in held_out.under.items():
        now = sum(each < threshold - LEAST_FALL for each in confidences) / count
        if now - before < MORE_UNSURE * bar.effect:
            continue
        low, _ = _interval(now, count, bar.traffic / len(held_out.under))
        _, high = _interval(before, held_out.items, bar.reference / len(held_out.under))
        if low > high:
            share = sum(each < threshold for each in confidences) / count
            found.append(Fall(threshold=threshold, share=share, held_out_share=before))
    return sorted(found, key=lambda each: each.held_out_share - each.share)


def moves(answers: Counter[str], expected: ExpectedShares, bar: Bar) -> list[Moved]:
    """The largest first. `answers` has only labels that are `expected`."""
    found, count, labels = [], answers.total(), len(expected.shares)
    for label, before in expected.shares.items():
        now = answers[label] / count
        less, more = sorted((now, before))
        is_large = more * (1 - less) >= ODDS_RATIO**bar.effect * less * (1 - more)
        if not is_large or more - less < LEAST_MOVE * bar.effect:
            continue
        low, high = _interval(now, count, bar.traffic / labels)
        least, most = _interval(before, expected.rows, bar.reference / labels)
        if low > most + expected.slack or high < least - expected.slack:
            found.append(Moved(label=label, share=now, expected=before))
    return sorted(found, key=lambda each: -abs(each.share - each.expected))


def _interval(share: float, count: float, tail: float) -> tuple[float, float]:
    """Clopper and Pearson's, which holds far into the tails."""
    from scipy.special import betaincinv

    some, rest = share * count, (1 - share) * count
    low = betaincinv(some, rest + 1, tail) if some > 0 else 0
    high = betaincinv(some + 1, rest, 1 - tail) if rest > 0 else 1
    return float(low), float(high)
