"""What runs have refused, and what an operator has accepted since."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored


class AcceptedData(Stored):
    at: datetime


@dataclass(frozen=True)
class Refusals:
    """An override answers a refusal that someone has seen, so each one is noted by its id."""

    home: Home
    recipe: str

    def note(self, refusal: str, despite: str) -> None:
        """`despite` is the override that the refusing run had been given, if any."""
        write_atomically(self._notes / refusal, despite)

    def noted(self) -> dict[str, str]:
        paths = self._notes.glob("[!.]*")
        return {path.name: path.read_text(encoding="utf-8") for path in paths}

    def accept_data(self, findings: Iterable[str]) -> None:
        for finding in findings:
            AcceptedData(at=datetime.now(UTC)).write(self._accepted / f"{finding}.json")

    def accepted_data(self) -> set[str]:
        return {path.stem for path in self._accepted.glob("*.json")}

    @property
    def _notes(self) -> Path:
        return self.home.recipes / self.recipe / "refusals"

    @property
    def _accepted(self) -> Path:
        return self.home.releases / self.recipe / "accepted_data"
