"""Feedback whose label the accepted rows with similar prompts speak against.

True corrections are the prompts that the model got wrong, and the neighbours often get those wrong
too. But they seldom rule the true label out, as they do a wrong one. Each group's two shares come
from `benchmarks/corrections.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.releases.floods import FEWEST_DISPUTED
from xtrain_dagster.stages.data.wrong_labels.support import (
    FEWEST_PROMPTS,
    Example,
    Support,
    support_for,
)
from xtrain_dagster.stages.data_check.feedback.floods import Group

RULED_OUT, CLEAR_LEAD = 0.1, 5
MOST_RARE = 0.05
"""Where more of the accepted rows than this have a rare label, another such label is no news."""
AGAINST = "have a label that similar accepted rows rule out"

Mask = NDArray[np.bool_]


def label_groups(
    new: Sequence[Example],
    kinds: Sequence[str],
    accepted: Sequence[Example],
    weigh: Callable[[Sequence[Example], Sequence[Example]], Support] = support_for,
) -> Iterator[Group]:
    """`kinds` has each new row's, as in `Verdict`. There is no group if no label can be judged."""
    had, size = dict(sorted(accepted)), len(new)
    support = weigh([*new, *((p, had.get(p, label)) for p, label in new)], accepted)
    if not support.likeliest[0]:
        return
    odds, old_odds = support.odds[:size], support.odds[size:]
    labels, likeliest = np.array([label for _, label in new], object), support.likeliest[:size]
    is_judged, is_ruled_out = support.is_judged[:size], odds < RULED_OUT
    corrected, approved = (np.array(kinds) == kind for kind in ("corrected", "approved"))

    def group(words: str, rows: Mask, is_disputed: Mask, honest: float, flooded: float) -> Group:
        return Group(words, np.flatnonzero(rows), is_disputed[rows], honest, flooded)

    counts = Counter(labels[corrected].tolist())
    is_stray = np.array([counts[label] < FEWEST_PROMPTS for label in labels]) & _is_closed(accepted)
    yield group(
        f"corrections {AGAINST}", corrected & (is_judged | is_stray), is_ruled_out, 0.15, 0.3
    )
    yield group(f"approved answers {AGAINST}", approved & is_judged, is_ruled_out, 0.05, 0.15)
    words = "corrections and approvals overturn an accepted label that similar rows bear out"
    overturns = np.array([had.get(prompt, label) != label for prompt, label in new])
    is_worse = old_odds > CLEAR_LEAD * odds
    yield group(words, overturns & (corrected | approved) & is_judged, is_worse, 0.3, 0.6)
    words = "bad ratings are of the very label that similar accepted rows have"
    yield group(words, ~corrected & ~approved, labels == np.array(likeliest, object), 0.65, 0.85)

    looks: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for at in np.flatnonzero(corrected).tolist():
        looks[labels[at]][likeliest[at]] += 1
    for label in sorted(label for label, count in counts.items() if count >= FEWEST_DISPUTED):
        its = corrected & (labels == label)
        others = [name for name, _ in looks[label].most_common() if name != label]
        if is_judged[its].all():
            words = f"corrections to {label[:60]!r} clearly look like another label"
            words += f", most often {others[0][:60]!r}" if others else ""
            yield group(words, its, support.lead[:size] > CLEAR_LEAD, 0.45, 0.7)
        else:  # A new label may well take over prompts from one old label, but not from all.
            words = f"corrections to the new label {label[:60]!r} look like various old ones"
            is_other = np.array(likeliest, object) != others[0]
            yield group(words, its, is_ruled_out & is_other, 0.4, 0.65)


def _is_closed(accepted: Sequence[Example]) -> bool:
    sizes = Counter(label for _, label in accepted).values()
    return sum(size for size in sizes if size < FEWEST_PROMPTS) <= MOST_RARE * len(accepted)
