"""Which floods of bad feedback runs have shown, and which an operator has accepted.

They go by their disputed rows. Feedback keeps coming between a refusal and its answer, so the next
run seldom finds the very same flood, and may find one that nobody has seen.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.findings import Finding

FEWEST_DISPUTED = 25
"""Fewer rows are no flood."""
MOST_GROWTH = 0.1


@dataclass(frozen=True)
class Floods:
    """Other findings are neither noted here, nor seen or accepted."""

    home: Home
    recipe: str

    def note(self, refused: Iterable[Finding]) -> None:
        _add(self._refused, refused)

    def accept(self, findings: Iterable[Finding]) -> None:
        _add(self._accepted, findings)

    def was_seen(self, finding: Finding) -> bool:
        return _covers(self._refused, finding)

    def is_accepted(self, finding: Finding) -> bool:
        return _covers(self._accepted, finding)

    @property
    def _refused(self) -> Path:
        return self.home.recipes / self.recipe / "refused_feedback"

    @property
    def _accepted(self) -> Path:
        return self.home.releases / self.recipe / "accepted_data" / "feedback"


def _covers(path: Path, finding: Finding) -> bool:
    if not finding.disputed:
        return False
    rows = {*finding.disputed}
    most = max(FEWEST_DISPUTED, MOST_GROWTH * len(rows))
    return len(rows - _read(path)) < min(most, len(rows) / 2)


def _add(path: Path, findings: Iterable[Finding]) -> None:
    if rows := {row for each in findings for row in each.disputed}:
        write_atomically(path, "\n".join(sorted(rows | _read(path))))


def _read(path: Path) -> set[str]:
    try:
        return {*path.read_text("ascii", errors="replace").split()}
    except FileNotFoundError:
        return set()
