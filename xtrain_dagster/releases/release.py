"""What the registry records about a release."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from xtrain_dagster.models.weights import Weights
from xtrain_dagster.receipt.envelope import Signature
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.record import Record, Stored
from xtrain_dagster.releases.delivery import Delivery

LISTING = "listing.json"
TRAINED_ROWS = "trained_rows.parquet"
"""The ids of the training rows, in `token_shards` and in each release."""

Role = Literal["live", "champion"]


class Reference(Record):
    """An earlier release that a gate compares with. One that holds both roles comes twice."""

    role: Role
    release: int
    weights: Weights
    """As served, so quantized if the release is."""
    folder: Path


class Parent(Record):
    """The release that a warm start continues from."""

    release: int
    weights: Weights
    """As trained, before merging and quantizing."""
    trained_rows: Path
    settings: WarmStart


class Training(Record):
    """Where a release's training began, so that a rerun begins there too."""

    question: str
    """The key that the checkpoint would have after a full retrain."""
    recipe: str
    """A hash of all that decides the checkpoint, but for the rows."""
    excluded: str | None = None
    """A hash of `data.exclude`."""
    parent: int | None = None
    warm_start: WarmStart | None = None
    warm_starts: int = 0
    """Releases since the last full retrain."""


class Judgement(Record):
    """How one gate judged a release, so that a rerun can ask the very same question."""

    question: str
    """The gate's key without its references."""
    references: dict[Role, int]


class Release(Stored):
    recipe: str
    number: int
    created_at: datetime
    weights: str
    """The identity of `model/`. With `bundle`, it identifies the release."""
    bundle: str
    checkpoint: str
    """The identity of the trained weights in `checkpoint/`, before merging and quantizing."""
    base_model: Weights
    training: Training
    entries: dict[str, str]
    """The key of each store entry that it was made from."""
    packaging: str
    """A hash of the quantizing and serving settings, and of those stages' versions."""
    judgements: dict[str, Judgement]
    verdict: Literal["pass", "ungated", "fail"]
    scores: dict[str, float]
    override_reason: str | None = None
    """Why an operator promoted it over the gate's refusal."""
    beats_champion: bool = False
    receipt: str | None = None
    """The SHA-256 of its `receipt.json`."""
    destinations: dict[str, Delivery] = {}
    """The ledger: what became of the last request to each."""
    signature: Signature | None = None
    """Over all other fields."""
