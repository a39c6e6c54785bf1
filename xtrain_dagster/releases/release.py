"""What the registry records about a release."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.releases.envelope import Signature, to_be_signed

LISTING = "listing.json"
LISTING_TYPE = "application/vnd.xtrain.listing+json"
TENSORS = (".safetensors", ".gguf")
RECEIPT = "receipt.json"
ACCEPTED = "accepted.json"
"""Among a gate's reports: every item that the weights were accepted on."""
TRAINED_ROWS = "trained_rows.parquet"
"""The ids of the training rows, in `token_shards` and in each release."""

Role = Literal["live", "champion"]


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
    """What a stage that looks at earlier releases was asked, so that a rerun can reuse it."""

    question: str
    """The stage's key without its references."""
    references: dict[Role, int]


class Delivery(Record):
    """What became of a release at one destination."""

    status: Literal["published", "failed", "unconfirmed"]
    """`unconfirmed` is written before each request, and stays if no clear answer comes."""
    request: str
    """A hash of what was asked, and of whom. When either changes, it is sent anew."""
    address: str
    at: datetime
    where: str | None = None
    """Where the release can now be found: a URL, a CID or a name."""
    private: bool = False
    answer: JsonValue = None
    """The destination's own. Until it comes, what was there before."""
    error: str | None = None
    http_status: int | None = None
    not_before: datetime | None = None
    """From the destination's `Retry-After`."""


class Release(Stored):
    FORMAT: ClassVar[int] = 3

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
    agreement_with: dict[str, str] = {}
    """For each of those that is no accuracy, the teacher that wrote the references."""
    judged_by: dict[str, str] = {}
    written_rows: dict[str, int] = {}
    """The model-written rows that it was trained on, by teacher."""
    override_reason: str | None = None
    """Why an operator promoted it over the gate's refusal."""
    beats_champion: bool = False
    accepted: str | None = None
    """The SHA-256 of its `accepted.json`. Releases of format 1 have none."""
    receipt: str | None = None
    """The SHA-256 of its `receipt.json`."""
    destinations: dict[str, Delivery] = {}
    """What became of the last request to each."""
    signature: Signature | None = None
    """Over all other fields. They change as a release is sent, so no receipt can cover them."""

    def signed(self, sign: Callable[[bytes], Signature]) -> "Release":
        return self.model_copy(update={"signature": sign(listing_message(self.as_stored()))})

    @property
    def replaced(self) -> int | None:
        """The live release that its last gate compared it with."""
        return self.judgements[self.last_gate].references.get("live")

    @property
    def last_gate(self) -> str:
        return "quantized_weights" if "quantized_weights" in self.judgements else "eval_report"

    @property
    def test_name(self) -> str:
        return f"reports/{self.last_gate}/{ACCEPTED if self.accepted else 'report.json'}"

    @property
    def test_digest(self) -> str:
        """In format 1, the items lie in the store."""
        return self.accepted or hash_value(self.entries)

    def test_in(self, folder: Path) -> Path | None:
        """One of format 1 gets the file when rows are erased."""
        path = folder / "reports" / self.last_gate / ACCEPTED
        return path if self.accepted or path.exists() else None


class Reference(Record):
    """An earlier release that a stage looks at. One that holds two roles comes twice."""

    role: Role
    release: Release
    weights: Weights
    """As served, so quantized if the release is."""
    folder: Path
    test: Path | None
    """What a candidate must hold up on. None for a release of format 1."""
    test_digest: str
    new_test_reason: str | None = None
    """Why an operator put that test in the place of the release's own."""
    damage: str | None = None


def listing_message(fields: dict[str, Any]) -> bytes:
    """What a listing's signature covers."""
    signed = {name: value for name, value in fields.items() if name != "signature"}
    return to_be_signed(LISTING_TYPE, json.dumps(signed).encode())
