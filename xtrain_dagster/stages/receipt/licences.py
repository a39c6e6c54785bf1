"""Licences as model cards state them. The Hub refuses a card that names one it lacks."""

import re
from pathlib import Path

import yaml

from xtrain_dagster.base.errors import is_disk_full
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.receipt.contents import CARD

KNOWN = re.compile(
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


def licence_fields(licence: str | None) -> dict[str, str]:
    if not licence:
        return {}
    name = re.sub(r"[^a-z0-9.+]+", "-", licence.lower()).strip("-")
    if KNOWN.fullmatch(name):
        return {"license": name}
    return {"license": "other", "license_name": name.replace("+", "-plus")}


def licence_of(weights: Weights) -> str | None:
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
    return licence_of(weights.base) if weights.base else None


def _downloaded_card(weights: Weights) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(weights.name, CARD, revision=weights.commit))
    except Exception as error:  # Transport errors share no base class with the Hub's own.
        if is_disk_full(error):
            raise
        return None
