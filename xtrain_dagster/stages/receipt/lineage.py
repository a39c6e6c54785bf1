"""What a model descends from: its data, its base and its parent, and their licences."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from xtrain_dagster.base.errors import is_disk_full
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.core.model_names import parent_recipe
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import BaseModel, ParentRelease, read_receipt
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.data.sources.pinned import OWN_FILES
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.stages.receipt.contents import CARD
from xtrain_dagster.stages.receipt.locations import public_location
from xtrain_dagster.stages.receipt.stages import ReceiptJob
from xtrain_dagster.store.entry import Ingredients

KNOWN_LICENCES = re.compile(
    r"""apache-2\.0 | mit | isc | zlib | unlicense | wtfpl | postgresql | ncsa | ms-pl | unknown
    | other | afl-3\.0 | artistic-2\.0 | bsl-1\.0 | ecl-2\.0 | epl-[12]\.0 | eupl-1\.[12]
    | mpl-2\.0 | osl-3\.0 | bsd(-2-clause|-3-clause(-clear)?)?
    | agpl-3\.0 | gpl(-[23]\.0)? | lgpl(-2\.1|-3\.0)? | gfdl
    | cc | cc0-1\.0 | cc-by-(2\.0|2\.5|3\.0|4\.0) | cc-by-nd-4\.0 | cc-by-(sa|nc-nd)-[34]\.0
    | cc-by-nc(-sa)?-[234]\.0 | cdla-sharing-1\.0 | cdla-permissive-[12]\.0 | odc-by | odbl | pddl
    | openrail(\+\+)? | (bigscience|bigcode|creativeml)-openrail-m | bigscience-bloom-rail-1\.0
    | llama(2|3|3\.[123]|4) | gemma""",
    re.VERBOSE,
)
"""The Hub refuses a card that names any other."""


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
    for field, role, spec in sources_of(recipe.data):
        pinned = source_rows.pinned.get(OWN_FILES if role == "own" else field)
        digests = {k: str(v) for k, v in pinned.items()} if isinstance(pinned, dict) else {}
        first, count = next(iter(digests.values()), ""), len(digests)
        if spec.source == "hf" and re.fullmatch("[0-9a-f]{40}", first):
            text = f"{spec.hf_id}, split {spec.split}, at {first}"
            origins.append(DataOrigin(field, text, digests, spec.hf_id, first))
            continue
        text = f"The publisher's own files ({count:,}), hashed in the receipt"
        if spec.source == "lighthouse":
            text = f"IPFS {public_location(spec.cid or spec.path or spec.hf_id)}"
        origins.append(DataOrigin(field, text, digests))
    return origins


def base_record(base: Weights) -> BaseModel:
    if release := _release_holding(base):
        root = read_receipt(release).base_model
        hub_id, licence = root.hub_id, root.license
        if not licence and base.base:
            licence = _licence_of(base.base)
    else:
        hub_id, licence = (base.name if base.commit else None), _licence_of(base)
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
    return weights.folder.parents[1] if weights.folder and parent_recipe(weights.name) else None


def licence_fields(licence: str | None) -> dict[str, str]:
    if not licence:
        return {}
    name = re.sub(r"[^a-z0-9.+]+", "-", licence.lower()).strip("-")
    if KNOWN_LICENCES.fullmatch(name):
        return {"license": name}
    return {"license": "other", "license_name": name.replace("+", "-plus")}


def _licence_of(weights: Weights) -> str | None:
    """What its card states, or else its base's. None where there is no such card to be had."""
    from huggingface_hub import metadata_load

    card = weights.folder / CARD if weights.folder else _downloaded_card(weights)
    try:
        header = (metadata_load(card) if card else None) or {}
    except (OSError, ValueError, yaml.YAMLError):
        header = {}
    stated = header.get("license")
    if stated == "other":
        stated = header.get("license_name") or stated
    if isinstance(stated, list):
        stated = ", ".join(map(str, stated))
    if isinstance(stated, str) and re.fullmatch(r"[\w .,+-]{1,200}", stated):
        return stated
    return _licence_of(weights.base) if weights.base else None


def _downloaded_card(weights: Weights) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(weights.name, CARD, revision=weights.commit))
    except Exception as error:  # Transport errors share no base class with the Hub's own.
        if is_disk_full(error):
            raise
        return None
