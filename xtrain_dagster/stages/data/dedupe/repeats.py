"""Whether a row that looks like an earlier one may be dropped in its favour."""

from collections.abc import Callable
from functools import lru_cache

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.dedupe.same_answer import same_answer
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.verdicts import read_verdict


class Repeats:
    """Rows go by their index in `positions`. `corrects` is as in `same_answer`, among the files.

    `positions` may have rows that feedback has overruled, so that their copies stay out too.
    """

    def __init__(self, table: RowTable, positions: Positions, *, corrects: bool) -> None:
        self.table, self.positions, self.corrects = table, positions, corrects
        self.row = lru_cache(maxsize=256)(lambda index: table.row(int(positions[index])))

    def confirm(
        self, ours: int, theirs: int, paraphrase: Callable[[str, str], bool] = lambda *_: False
    ) -> bool:
        table, pair = self.table, self.positions[[ours, theirs]]
        has_feedback = table.is_feedback[pair].any()
        if not table.alive[pair[0]] or (has_feedback and not table.alive[pair[1]]):
            return False
        if has_feedback and self._is_edit(*pair.tolist()):
            return False
        corrects = self.corrects and not has_feedback
        return same_answer(self.row(ours), self.row(theirs), paraphrase, corrects=corrects)

    def _is_edit(self, position: int, other: int) -> bool:
        """The usual correction is a small change to a long answer, so every character counts."""
        columns = self.table.table
        verdict = read_verdict(columns["found"][position].as_py())
        is_correction = verdict is not None and verdict.kind == "corrected"
        return is_correction and columns["answer"][position] != columns["answer"][other]
