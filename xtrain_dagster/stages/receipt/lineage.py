"""The data and the releases that a model descends from."""

import re
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.core.model_names import parent_recipe
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import BaseModel, ParentRelease, read_receipt
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.data.sources.feedback import described
from xtrain_dagster.stages.data.sources.pinned import pin_name
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.stages.receipt.licences import licence_of
from xtrain_dagster.stages.receipt.locations import public_location
from xtrain_dagster.stages.receipt.stages import ReceiptJob
from xtrain_dagster.store.entry import Ingredients


@dataclass(frozen=True)
class DataOrigin:
    field: str
    description: str
    digests: dict[str, str]
    """Of each file that was read, by name."""
    hub_id: str | None = None
    commit: str | None = None


def data_origins(recipe: Recipe, source_rows: Ingredients) -> list[DataOrigin]:
    origins = []
    for field, _, spec in sources_of(recipe.data):
        pinned = source_rows.pinned.get(pin_name(field))
        digests = {k: str(v) for k, v in pinned.items()} if isinstance(pinned, dict) else {}
        first, count = next(iter(digests.values()), ""), len(digests)
        if spec.source == "hf" and re.fullmatch("[0-9a-f]{40}", first):
            text = f"{spec.hf_id}, split {spec.split}, at {first}"
            origins.append(DataOrigin(field, text, digests, spec.hf_id, first))
            continue
        text = f"The publisher's own files ({count:,}), hashed in the receipt"
        if spec.source == "feedback":
            text = described(first)
        if spec.source == "lighthouse":
            text = f"IPFS {public_location(spec.cid or spec.path or spec.hf_id)}"
        origins.append(DataOrigin(field, text, digests))
    return origins


def base_record(base: Weights) -> BaseModel:
    if release := _release_holding(base):
        root = read_receipt(release).base_model
        hub_id, licence = root.hub_id, root.license
        if not licence and base.base:
            licence = licence_of(base.base)
    else:
        hub_id, licence = (base.name if base.commit else None), licence_of(base)
    return BaseModel(
        name=public_location(base.name),
        commit=base.commit,
        identity=base.identity,
        hub_id=hub_id,
        license=licence,
    )


def parent_record(job: ReceiptJob) -> ParentRelease | None:
    """The release that a warm start continued from, or else the one that is the base model."""
    weights = job.parent.weights if job.parent else job.invocation.base_model()
    folder = job.parent.trained_rows.parent if job.parent else _release_holding(weights)
    if folder is None:
        return None
    return ParentRelease(
        recipe=folder.parent.name,
        release=int(folder.name),
        checkpoint=weights.identity,
        receipt=hash_file(folder / RECEIPT),
        warm_start=job.parent.settings if job.parent else None,
    )


def _release_holding(weights: Weights) -> Path | None:
    if not weights.folder or not parent_recipe(weights.name):
        return None
    # A base is a release's checkpoint, and a teacher its served weights, which lie less deep.
    return next(folder for folder in weights.folder.parents if folder.name.isdecimal())
