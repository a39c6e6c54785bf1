"""An invocation that takes from a receipt what another takes from the world as it is today."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.releases.release import Parent, Reference
from xtrain_dagster.store.entry import Entry


@dataclass(frozen=True, kw_only=True)
class Replay(Invocation):
    """Its mappings go by stage name."""

    pins: Mapping[str, Pins]
    entries: Mapping[str, Entry]
    """The release's own results, for when what they were made from has changed or gone."""
    references: Mapping[str, tuple[Reference, ...]]
    base: Weights
    parent: Parent | None
    speed: tuple[JsonValue, JsonValue] | None
    """The dtype and the tuning, which decided the gradients' last bits."""

    def base_model(self) -> Weights:
        return self.base
