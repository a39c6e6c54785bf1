"""A store entry and its manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.origin import Origin
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.base.usage import Usage

MANIFEST = "manifest.json"
PAGE = "summary.md"
"""An entry's file of this name is shown on its asset's page."""


class Ingredients(Record):
    """Everything that decides an entry's key."""

    version: int
    settings: dict[str, JsonValue] = {}
    """Recipe fields, by dotted name."""
    pinned: dict[str, JsonValue] = {}
    """The content of what the recipe names: file hashes, Hub commits, the device."""
    inputs: dict[str, str] = {}
    """The identity of each input entry."""

    @property
    def key(self) -> str:
        return hash_value(self.model_dump(mode="json"))[:32]

    def also_pinning(self, more: Mapping[str, JsonValue]) -> "Ingredients":
        return self.model_copy(update={"pinned": {**self.pinned, **more}})


T = TypeVar("T")
UNLISTED = "not in receipts"
Unlisted = Annotated[T, UNLISTED]
"""A field of `Metrics` that receipts leave out, such as a command line or a path."""


class Metrics(Record):
    """A stage's figures. Its manifest holds them as JSON, and a receipt all but the `Unlisted`."""

    @classmethod
    def of(cls, holder: "HasMetrics") -> Self:
        return cls.model_validate(holder.metrics)

    def as_json(self) -> dict[str, Any]:
        """A field that was not given stays absent."""
        return self.model_dump(mode="json", exclude_unset=True)

    def headline(self) -> str:
        """The stage's line in the summary that a run ends on."""
        return ""


class HasMetrics(Protocol):
    @property
    def metrics(self) -> Mapping[str, JsonValue]: ...


class Output(Record):
    """What a build says about the folder it filled."""

    identity: str
    """A hash of only what matters downstream: never timings, paths or line numbers."""
    metrics: dict[str, JsonValue] = {}
    notices: tuple[str, ...] = ()
    """What the user should know, such as a setting that did not apply. Shown on reuse too."""
    origin: Origin | None = None
    """Filled in by the run, not by the stage."""
    usage: Usage | None = None
    """Filled in around a stage that was given a device."""


class FileInfo(Record):
    sha256: str
    bytes: int
    modified_ns: int | None = None


class Manifest(Stored):
    kind: str
    key: str
    ingredients: Ingredients
    output: Output
    files: dict[str, FileInfo]
    created_at: datetime


@dataclass(frozen=True)
class Entry:
    path: Path
    manifest: Manifest

    @property
    def identity(self) -> str:
        return self.manifest.output.identity

    @property
    def metrics(self) -> dict[str, JsonValue]:
        return self.manifest.output.metrics
