"""Whether the files that are about to be relied on are still those of the release."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.inference.calibration import CALIBRATION
from xtrain_dagster.releases.envelope import Envelope
from xtrain_dagster.releases.erasures import erasure_files, erasure_in, hashes_after
from xtrain_dagster.releases.release import RECEIPT, Release
from xtrain_dagster.store.store import Store

GATES = ("eval_report", "quantized_weights")
SERVED = ("model/", "bundle/", *(f"reports/{gate}/{CALIBRATION}" for gate in GATES))


def damage_of(folder: Path, release: Release, parts: Iterable[str], store: Store) -> str | None:
    """The first file that differs from the receipt, among those whose names begin with `parts`."""
    receipt = folder / RECEIPT
    if not receipt.is_file() or hash_file(receipt) != release.receipt:
        return f"{receipt} is missing or has changed"
    statement = json.loads(Envelope.parse(receipt.read_bytes()).payload)
    files = {each["name"]: each["digest"]["sha256"] for each in statement["subject"]}
    erasures = []
    for path in erasure_files(folder):
        with suppress(ValueError):  # The files that it changed will show.
            erasures.append(erasure_in(Envelope.parse(path.read_bytes())))
    allowed = hashes_after(files, erasures)
    wanted = {folder / name: allowed[name] for name in files if name.startswith(tuple(parts))}
    if missing := [path for path in wanted if not path.is_file()]:
        return f"{missing[0]} is missing"
    digests = zip(wanted, store.digests([*wanted]), strict=True)
    return next((f"{path} has changed" for path, now in digests if now not in wanted[path]), None)
