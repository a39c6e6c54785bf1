"""What a receipt says, and the one reader of `receipt.json`."""

import json
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from pydantic import JsonValue

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.origin import Origin
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.base.usage import Usage
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.releases.envelope import STATEMENT_TYPE, Envelope, statement
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.store.entry import Ingredients

PREDICATE_TYPE = "urn:xtrain:receipt"


class BaseModel(Record):
    name: str
    commit: str | None
    identity: str
    hub_id: str | None
    """The Hub model at the root of its lineage, if there is one."""
    license: str | None = None
    """As the card of the model at that root states it."""


class ParentRelease(Record):
    recipe: str
    release: int
    checkpoint: str
    receipt: str
    """The SHA-256 of its `receipt.json`."""
    warm_start: WarmStart | None = None
    """None where it is the base model, as `release:<recipe>`."""


class AskedRecord(Record):
    """A teacher or a judge. An endpoint's address may be private, and is never recorded."""

    name: str
    weights: BaseModel | None
    """None for an endpoint. A release is named `release:<recipe>@<number>`."""

    @property
    def description(self) -> str:
        if not self.weights:
            return f"{self.name}, at an endpoint"
        if self.weights.commit:
            return f"{self.name} at {self.weights.commit}"
        return f"{self.name}, with the digest {self.weights.identity[:16]}"


class TeacherRecord(AskedRecord):
    rows: int
    """Those that it wrote, of the rows that the weights were trained on."""
    inherited_rows: int
    """Of those, the ones that only the releases before a warm start trained on."""


class StageRecord(Record):
    key: str
    identity: str
    ingredients: Ingredients
    """Only those that are listed, so they need not hash to `key`."""
    metrics: dict[str, JsonValue]
    files: dict[str, str]
    """SHA-256 by file name."""
    origin: Origin | None
    usage: Usage | None


class Receipt(Stored):
    FORMAT: ClassVar[int] = 3
    """Format 1 held the whole recipe, and all of each stage's pins and metrics."""

    recipe_name: str
    recipe_sha256: str
    created_at: datetime
    key_id: str
    weights: str
    base_model: BaseModel
    parent: ParentRelease | None
    trained_rows: int | None = None
    """With those of the releases that a warm start continued from. Recorded since format 3."""
    teachers: tuple[TeacherRecord, ...] = ()
    """The recipe's, and any other that wrote some of those rows."""
    judge: AskedRecord | None = None
    override_reason: str | None
    measured: dict[str, JsonValue]
    not_measured: dict[str, str]
    """For each null in `measured`, the reason."""
    tuning: dict[str, JsonValue] | None
    """What decided the gradients' last bits. Only the built-in trainer tells."""
    recipe: dict[str, Any]
    """Its listed fields, with defaults filled in and overrides applied."""
    recipe_as_written: dict[str, Any]
    """Without the defaults, since xtrain chooses some settings itself unless they are written."""
    stages: dict[str, StageRecord]
    files: dict[str, str] = {}
    """The SHA-256 of each file of the release. They are the Statement's subjects."""

    @property
    def served_stage(self) -> str:
        return "quantized_weights" if "quantized_weights" in self.stages else "merged_weights"

    @property
    def written_rows(self) -> dict[str, int]:
        """Of the trained rows, by teacher."""
        rows = Counter[str]()
        for teacher in self.teachers:
            rows[teacher.name] += teacher.rows
        return dict(+rows)

    def as_statement(self) -> dict[str, Any]:
        predicate = self.as_stored()
        return statement(predicate.pop("files"), PREDICATE_TYPE, predicate)


def receipt_in(envelope: Envelope) -> Receipt:
    """Raises ValueError."""
    try:
        fields = json.loads(envelope.payload)
        if (fields["_type"], fields["predicateType"]) != (STATEMENT_TYPE, PREDICATE_TYPE):
            raise ValueError("it is not a receipt of xtrain's")
        files = {each["name"]: each["digest"]["sha256"] for each in fields["subject"]}
        return Receipt.from_stored({**fields["predicate"], "files": files}, "The receipt")
    except (KeyError, TypeError):
        raise ValueError("it is not an in-toto Statement") from None


def read_receipt(folder: Path) -> Receipt:
    """The receipt in a release, a store entry or a downloaded copy. Checks no signature."""
    try:
        return receipt_in(Envelope.parse((folder / RECEIPT).read_bytes()))
    except (OSError, ValueError):
        raise StageError(f"{folder / RECEIPT} is damaged. Restore it from a backup.") from None
