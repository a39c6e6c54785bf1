"""Noticing a teacher that says the same whatever it is asked, as a service in trouble does."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.data.wording import normalise

FEWEST_ALIKE, MOST_ALIKE = 20, 500
"""From the first, so many of one text in a row are no chance. At the second, no more is paid."""
LONGEST_LABEL_WORDS = 3
MOST_RARE_LABELS = 5
MOST_COUNTED = 1000


@dataclass
class Streak:
    answer: str = ""
    rows: list[str] = field(default_factory=list)
    texts: set[str] = field(default_factory=set)
    """As they were stored."""


class Sameness:
    def __init__(self, is_peoples: Callable[[str], bool]) -> None:
        self.is_peoples = is_peoples
        self.long: list[Streak] = []
        self.counts: Counter[str] = Counter()
        """Of the first different answers."""
        # New prompts may lie scattered among those with stored replies.
        self._latest = {"all": Streak(), "new": Streak()}

    def add(self, row_id: str, reply: Reply) -> bool:
        """Returns whether a streak has just reached `MOST_ALIKE`."""
        answer, is_too_long = normalise(reply.text), False
        if answer in self.counts or len(self.counts) < MOST_COUNTED:
            self.counts[answer] += 1
        for among in ("all", "new") if reply.is_new else ("all",):
            if self._latest[among].answer != answer:
                self._latest[among] = Streak(answer)
            streak = self._latest[among]
            streak.rows.append(row_id)
            streak.texts.add(reply.text)
            if len(streak.rows) == FEWEST_ALIKE:
                self.long.append(streak)
            is_too_long |= len(streak.rows) == MOST_ALIKE
        return is_too_long

    def doubted(self) -> list[Streak]:
        return [streak for streak in self.long if not self._may_recur(streak.answer)]

    def _may_recur(self, answer: str) -> bool:
        """Short answers that mostly recur are labels in all but name, and a file may be sorted."""
        if len(self.counts) == 1:
            return False
        short = sum(map(_is_short, self.counts))
        once = sum(count == 1 for count in self.counts.values())
        half = len(self.counts) / 2
        if _is_short(answer) and short > half and once <= max(MOST_RARE_LABELS, half):
            return True
        return self.is_peoples(answer)


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= LONGEST_LABEL_WORDS
