"""From both models' answers to the figures."""

from collections import Counter
from collections.abc import Sequence

from scipy.stats import binomtest

from xtrain_dagster.stages.evaluate.shadow_figures import Change, Move, Shadow, Tally

MOVES_SHOWN = 10


def summed_up(empty: Shadow, changes: Sequence[Change], prompts: int, trained: int) -> Shadow:
    """`trained` of the `prompts` were feedback in the candidate's rows."""
    moves = Counter((each.before, each.after) for each in changes).most_common(MOVES_SHOWN)
    figures = {
        "all": _tally(prompts, changes),
        "trained": _tally(trained, [each for each in changes if each.trained]),
        "others": _tally(prompts - trained, [each for each in changes if not each.trained]),
        "moves": tuple(Move(before=a, after=b, prompts=n) for (a, b), n in moves if a and b),
        "changes": tuple(changes),
    }
    return empty.model_copy(update=figures)


def _tally(prompts: int, changes: Sequence[Change]) -> Tally:
    if not prompts:
        return Tally()
    low, high = binomtest(len(changes), prompts).proportion_ci(method="wilson")
    return Tally(
        prompts=prompts,
        changed=len(changes),
        interval=(100 * low, 100 * high),
        feedback=Counter(each.feedback for each in changes if each.feedback),
    )
