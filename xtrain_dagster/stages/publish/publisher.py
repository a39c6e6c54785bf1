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
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Delivery, Release
from xtrain_dagster.stages.publish.placements import Placement
from xtrain_dagster.stages.receipt.contents import published_names


@dataclass(frozen=True)
class Outgoing:
    """A release that is to be sent, and its registry at one moment."""

    release: Release
    registry: Registry
    history: Snapshot

    @classmethod
    def of(cls, registry: Registry, number: int) -> "Outgoing":
        history = registry.snapshot()
        release = history.numbered(number)
        assert release is not None, "its listing has just been read"
        return cls(release, registry, history)

    @property
    def folder(self) -> Path:
        return self.registry.folder(self.release.number)

    @property
    def files(self) -> dict[str, Path]:
        """Those of the published copy, by their names there."""
        names = published_names(read_receipt(self.folder).files)
        return {name: self.folder / source for name, source in names.items()}

    def where(self, destination: str) -> str | None:
        delivery = self.release.destinations.get(destination)
        return delivery.where if delivery and delivery.status == "published" else None

    def earlier(self, destination: str) -> Iterator[tuple[Release, Delivery]]:
        for other in self.history.releases:
            if other.number != self.release.number and destination in other.destinations:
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
    holds_one: ClassVar[bool] = False
    """Whether a release takes the place of the one before it there."""
    follows_live: ClassVar[bool] = False
    """Whether it answers clients, so that a rollback must reach it."""

    recipe: Recipe
    secrets: set[str] = field(default_factory=set, repr=False)
    """Those that it has read, to be kept out of all that is recorded."""
    is_overridden: bool = False
    """Whether `--set` has a part in naming it."""

    @property
    @abstractmethod
    def address(self) -> str: ...

    @abstractmethod
    def describe(self) -> str:
        """What would go there."""

    def check_recipe(self, invocation: Invocation) -> None:
        """Refuse a recipe whose releases could never go there, also in a run that sends nothing."""
        return

    @abstractmethod
    def check(self) -> None:
        """Refuse what cannot work. It runs before training, and asks nobody."""

    def why_withheld(self, outgoing: Outgoing | None) -> str | None:
        """Why nothing goes there although the recipe names it. There may be no release yet."""
        return None

    @abstractmethod
    def request(self, outgoing: Outgoing) -> JsonValue:
        """All that decides what is sent."""

    def is_at(self, placed: Placement) -> bool:
        return False

    def still_holds(self, outgoing: Outgoing) -> bool:
        """Whether a release that arrived is there today. Most destinations are not asked."""
        return True

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent | None:
        """Before each try, changing nothing: is it there? None if the destination cannot tell.

        `doubtful` is an earlier try that may have arrived.
        """
        return None

    @abstractmethod
    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived: ...

    @property
    def timeout(self) -> float:
        return self.recipe.publish.timeout_seconds

    def fingerprint(self, outgoing: Outgoing) -> str:
        return hash_value([self.address, self.request(outgoing)])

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
