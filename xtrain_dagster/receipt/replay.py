"""A launch that takes from a receipt what another would take from the world as it is today."""

from dataclasses import dataclass

from xtrain_dagster.data.sources.pinned import SourcePins
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.releases.release import Parent, Reference
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.train.plan import Tuning
from xtrain_dagster.train.precision import Dtype


@dataclass(frozen=True, kw_only=True)
class Replay(Launch):
    sources: SourcePins
    rows: Entry | None
    """The release's own `source_rows`, for when its files have changed or gone."""
    base: Weights
    parent: Parent | None
    kept_out: tuple[Reference, ...]
    """The release whose test was kept out of training."""
    speed: tuple[Dtype, Tuning] | None
    """What decided the gradients' last bits."""

    def base_model(self) -> Weights:
        return self.base
