"""What a destination's publisher is given, and what it answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.delivery import Delivery
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.receipt.contents import published_names


@dataclass(frozen=True)
class Parcel:
    release: Release
    folder: Path
    others: tuple[Release, ...]
    """The recipe's other releases."""

    @property
    def files(self) -> dict[str, Path]:
        """Those of the published copy, by their names there."""
        names = published_names(read_receipt(self.folder).files)
        return {name: self.folder / source for name, source in names.items()}

    def where(self, destination: str) -> str | None:
        delivery = self.release.destinations.get(destination)
        return delivery.where if delivery and delivery.status == "published" else None

    def earlier(self, destination: str) -> Iterator[tuple[Release, Delivery]]:
        for other in self.others:
            if destination in other.destinations:
                yield other, other.destinations[destination]


@dataclass(frozen=True)
class Arrived:
    answer: JsonValue
    where: str | None = None
    private: bool = False
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Absent:
    before: JsonValue = None
    """What sending will replace."""


@dataclass
class Publisher(ABC):
    name: ClassVar[str]
    """In `listing.json`."""
    after: ClassVar[tuple[str, ...]] = ()
    """Destinations whose answers it needs, if the recipe sends to them."""
    repeatable: ClassVar[bool] = False
    """Whether the same request twice has the effect of one."""

    recipe: Recipe
    secrets: set[str] = field(default_factory=set, repr=False)
    """Those that it has read, to be kept out of all that is recorded."""

    @property
    @abstractmethod
    def address(self) -> str: ...

    @abstractmethod
    def describe(self) -> str:
        """What would go there."""

    @abstractmethod
    def check(self) -> None:
        """Refuse what cannot work. It runs before training, and asks nobody."""

    def why_withheld(self, parcel: Parcel | None) -> str | None:
        """Why nothing goes there although the recipe names it. There may be no release yet."""
        return None

    @abstractmethod
    def request(self, parcel: Parcel) -> JsonValue:
        """All that decides what is sent."""

    def look(self, parcel: Parcel, doubtful: Delivery | None) -> Arrived | Absent | None:
        """Before each try, changing nothing: is it there? None if the destination cannot tell.

        `doubtful` is an earlier try that may have arrived.
        """
        return None

    @abstractmethod
    def send(self, parcel: Parcel, reporter: Reporter) -> Arrived: ...

    @property
    def timeout(self) -> float:
        return self.recipe.publish.timeout_seconds

    def fingerprint(self, parcel: Parcel) -> str:
        return hash_value([self.address, self.request(parcel)])

    def credential(self, variable: str, what: str) -> str:
        value = os.environ.get(variable, "").strip()
        if not value or not (value.isascii() and value.isprintable()) or " " in value:
            problem = "holds characters that cannot be sent" if value else "is not set"
            raise UsageError(
                f"Sending to {self.name} needs {what} in {variable}, which {problem}. "
                "Set it, or run without --send and XTRAIN_SEND."
            )
        self.secrets.add(value)
        return value

    def bearer(self, variable: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.credential(variable, 'a key')}"} if variable else {}
