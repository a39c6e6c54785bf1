"""Whether the files that are about to be relied on are still those of the release."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path

from xtrain_dagster.hashing import hash_file
from xtrain_dagster.releases.release import RECEIPT, Release
from xtrain_dagster.store.store import Store

SERVED = ("model/", "bundle/")


def damage_of(folder: Path, release: Release, parts: Iterable[str], store: Store) -> str | None:
    """The first file that differs from the receipt, among those whose names begin with `parts`."""
    receipt = folder / RECEIPT
    if not receipt.is_file() or hash_file(receipt) != release.receipt:
        return f"{receipt} is missing or has changed"
    statement = json.loads(base64.b64decode(json.loads(receipt.read_bytes())["payload"]))
    wanted = {
        folder / each["name"]: each["digest"]["sha256"]
        for each in statement["subject"]
        if each["name"].startswith(tuple(parts))
    }
    if missing := [path for path in wanted if not path.is_file()]:
        return f"{missing[0]} is missing"
    digests = zip(wanted, store.digests([*wanted]), strict=True)
    return next((f"{path} has changed" for path, digest in digests if digest != wanted[path]), None)
