"""Each name in an Ollama that a recipe's releases were put under, for a rollback to find.

A listing will not do: it keeps only a release's last request, to whichever address that went.
"""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Stored
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry

FOLDER = "ollama"


class Placement(Stored):
    address: str
    """Without secrets."""
    model: str
    release: int | None
    """None from the request that moves the name until its answer."""
    at: datetime
    is_overridden: bool
    """Whether `--set` named it, so that a recipe which lacks it has not withdrawn from it."""

    def __str__(self) -> str:
        return f"{self.model} at {self.address}"

    def path(self, registry: Registry) -> Path:
        return registry.root / FOLDER / f"{hash_value([self.address, self.model])[:16]}.json"

    def may_be_rolled_back(self, history: Snapshot) -> bool:
        return self.release is None or self.release in history.state.rolled_back


def placements_of(registry: Registry) -> list[Placement]:
    """The latest first."""
    return sorted(_read(registry), key=lambda each: each.at, reverse=True)


def _read(registry: Registry) -> Iterator[Placement]:
    for path in (registry.root / FOLDER).glob("[!.]*.json"):
        try:
            yield Placement.read(path)
        except ValueError:
            raise StageError(
                f"{path} is damaged, so it is not known which release an Ollama has. "
                "Delete it, and run the recipe with --send."
            ) from None
