"""Checking a release, or a published copy of one, against its receipt. It needs no network."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.record import Record
from xtrain_dagster.releases.envelope import PAYLOAD_TYPE, Envelope, Signature, to_be_signed
from xtrain_dagster.releases.erasures import Erasure, erasure_files, erasure_in, hashes_after
from xtrain_dagster.releases.receipt import Receipt, receipt_in
from xtrain_dagster.releases.release import LISTING, RECEIPT, listing_message
from xtrain_dagster.stages.receipt.contents import ADDED_BY_THE_HUB, published_names
from xtrain_dagster.stages.receipt.keys import PublicKey

ALTERED = "changed after it was signed"


class Mismatch(Record):
    file: str
    problem: str

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}"


class Verification(Record):
    layout: Literal["release", "published"]
    differences: tuple[Mismatch, ...]
    files_checked: int = 0
    ignored: tuple[str, ...] = ()
    erased: tuple[str, ...] = ()
    """The files from which a signed record says that excluded rows were erased."""
    receipt: Receipt | None = None
    """None unless a trusted key signed it."""


def verify_folder(folder: Path, keys: Sequence[PublicKey]) -> Verification:
    is_release = (folder / "model").is_dir() or (folder / LISTING).exists()
    layout: Literal["release", "published"] = "release" if is_release else "published"
    try:
        receipt = receipt_in(_trusted(folder / RECEIPT, keys))
    except ValueError as error:
        mismatch = Mismatch(file=RECEIPT, problem=str(error))
        return Verification(layout=layout, differences=(mismatch,))

    expected = receipt.files
    skipped = () if is_release else ADDED_BY_THE_HUB
    if not is_release:
        names = published_names(expected).items()
        expected = {name: expected[there] for name, there in names if there in expected}
    found = set(_names(folder, "", skipped)) - {RECEIPT, LISTING}
    ignored = tuple(name for name in skipped if os.path.lexists(folder / name))
    erasures, problems = _trusted_erasures(folder, keys) if is_release else ([], {})
    allowed = hashes_after(expected, erasures)
    for name in {*found, *expected} - problems.keys():
        problems[name] = _problem(folder, name, allowed, found)
    if is_release:
        problems[LISTING] = listing_problem(folder, keys)
    differences = [Mismatch(file=n, problem=p) for n, p in sorted(problems.items()) if p]
    return Verification(
        layout=layout,
        differences=tuple(differences),
        files_checked=len(expected) + (2 if is_release else 1),  # With the receipt and any listing.
        ignored=ignored,
        erased=tuple(sorted({change.name for each in erasures for change in each.files})),
        receipt=receipt,
    )


def _trusted_erasures(
    folder: Path, keys: Sequence[PublicKey]
) -> tuple[list[Erasure], dict[str, str | None]]:
    """With what is wrong with each record, by its name."""
    erasures, problems = [], dict[str, str | None]()
    for path in erasure_files(folder):
        name = path.relative_to(folder).as_posix()
        try:
            erasure = erasure_in(_trusted(path, keys))
            if erasure.receipt != hash_file(folder / RECEIPT):
                raise ValueError("belongs to another release")
            erasures.append(erasure)
            problems[name] = None
        except ValueError as error:
            problems[name] = str(error)
    return erasures, problems


def _trusted(path: Path, keys: Sequence[PublicKey]) -> Envelope:
    """Raises ValueError. Nothing in the payload is read until the signature holds."""
    content = _read(path)
    try:
        envelope = Envelope.parse(content)
    except ValueError:
        raise ValueError("damaged, or not a DSSE envelope") from None
    _require_signature(to_be_signed(PAYLOAD_TYPE, envelope.payload), envelope.signature, keys)
    if bytes(envelope) != content:
        raise ValueError(ALTERED)
    return envelope


def _require_signature(message: bytes, signature: Signature, keys: Sequence[PublicKey]) -> None:
    key = next((key for key in keys if key.id == signature.keyid), None)
    if key is None:
        trusted = " or ".join(key.id[:16] for key in keys)
        raise ValueError(f"signed by another key: {signature.keyid[:16]}, and not {trusted}")
    if not key.signed(message, signature):
        raise ValueError(ALTERED)


def listing_problem(folder: Path, keys: Sequence[PublicKey]) -> str | None:
    try:
        fields, signature = _parse_listing(_read(folder / LISTING))
        _require_signature(listing_message(fields), signature, keys)
    except ValueError as error:
        return str(error)
    is_its_own = fields.get("receipt") == hash_file(folder / RECEIPT)
    return None if is_its_own else "belongs to another release"


def _parse_listing(content: bytes) -> tuple[dict[str, Any], Signature]:
    """Raises ValueError. It reads plain JSON, so later versions may add fields."""
    with suppress(ValueError, RecursionError):
        fields = json.loads(content)
        if isinstance(fields, dict) and content == f"{json.dumps(fields, indent=2)}\n".encode():
            return fields, Signature.model_validate(fields.get("signature"))
    raise ValueError(ALTERED)


def _read(path: Path) -> bytes:
    """Raises ValueError."""
    try:
        if path.is_file():
            return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    raise ValueError("missing")


def _problem(
    folder: Path, name: str, expected: Mapping[str, set[str | None]], found: set[str]
) -> str | None:
    if name not in expected:
        return "added"
    try:
        if name not in found or not (folder / name).is_file():
            return "missing"
        return None if hash_file(folder / name) in expected[name] else "changed"
    except OSError as error:
        return f"cannot be read: {error.strerror}"


def _names(folder: Path, under: str, skipped: Sequence[str]) -> Iterator[str]:
    """All but folders. A link to a folder, or one that cannot be listed, counts as a file."""
    try:
        with os.scandir(folder / under) as listing:
            entries = [(under + each.name, each.is_dir(follow_symlinks=False)) for each in listing]
    except OSError:
        yield under
        return
    for name, is_folder in entries:
        if name in skipped:
            continue
        if is_folder:
            yield from _names(folder, f"{name}/", skipped)
        else:
            yield name
