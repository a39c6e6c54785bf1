"""Erasing rows from releases, under a signed record, so that their receipts still verify."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.models.weights import weights_in
from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.releases.envelope import Envelope, statement
from xtrain_dagster.releases.erasures import (
    ERASURES,
    PREDICATE_TYPE,
    Change,
    Erasure,
    erasure_files,
)
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import ACCEPTED, RECEIPT, Reference
from xtrain_dagster.releases.state_file import LostStateError
from xtrain_dagster.stages.data.eval_sets.accepted import (
    Accepted,
    MissingEvidenceError,
    read_accepted,
)
from xtrain_dagster.stages.receipt.keys import signing_key
from xtrain_dagster.store.store import Store


class _Locked(Store):
    """The purge holds the lock that marking an entry as used would wait for."""

    def mark_used(self, path: Path) -> None: ...


def erase_from_releases(
    home: Home, eraser: Eraser, recipe: str = "*", *, dry_run: bool
) -> Iterator[Path]:
    """Gives each file that changes. Call it while the store still has the tests of format 1."""
    for registry in map(Registry, sorted(home.releases.glob(f"{recipe}/"))):
        try:
            history = registry.inspect()
        except LostStateError:
            history = registry.rebuilt()
        for folder in sorted(registry.root.glob("*/reports/")):
            if (release := folder.parent).is_symlink():
                continue
            changes = _test_of_format_1(history, release, eraser, _Locked(home.store))
            for reports in sorted(folder.glob("*/")):
                changes |= eraser.from_folder(reports)
            # The labels of a release that can still be served are a part of the model.
            if release.name.isdecimal() and int(release.name) in history.state.pruned:
                changes |= eraser.from_folder(release / "bundle")
            if changes and not dry_run:
                _record_and_write(release, changes, home)
            yield from changes
        yield from _from_new_tests(registry, history, eraser, dry_run=dry_run)


def _test_of_format_1(
    history: Snapshot, folder: Path, eraser: Eraser, store: Store
) -> dict[Path, bytes]:
    """It lies in store entries that are about to go, so the release takes what is left of it."""
    release = history.numbered(int(folder.name)) if folder.name.isdecimal() else None
    if release is None or release.test_in(folder):
        return {}
    weights = weights_in(folder, folder.name, release.weights, release.base_model)
    reference = Reference(
        role="live", release=release, weights=weights, folder=folder, test=None, test_digest=""
    )
    with suppress(MissingEvidenceError):
        test = eraser.from_test(read_accepted(reference, store))
        return {folder / "reports" / release.last_gate / ACCEPTED: test.as_text().encode()}
    return {}


def _record_and_write(release: Path, changes: dict[Path, bytes], home: Home) -> None:
    files = tuple(
        Change(
            name=path.relative_to(release).as_posix(),
            old=hash_file(path) if path.exists() else None,
            new=hashlib.sha256(content).hexdigest(),
        )
        for path, content in changes.items()
    )
    if (release / RECEIPT).exists():
        now, receipt = datetime.now(UTC).isoformat(), hash_file(release / RECEIPT)
        erasure = Erasure(receipt=receipt, erased_at=now, files=files).as_stored()
        content = statement({each.name: each.new for each in files}, PREDICATE_TYPE, erasure)
        record = release / ERASURES / f"{len(erasure_files(release)) + 1:04d}.json"
        _replace(record, bytes(Envelope.around(content, signing_key(home).sign)), release)
    for path, new in changes.items():
        _replace(path, new, release)


def _replace(path: Path, content: bytes, release: Path) -> None:
    """By way of a file outside the release, where a kill leaves nothing that no receipt names."""
    write_atomically(scratch := release.with_name(".erasing"), content)
    path.parent.mkdir(exist_ok=True)
    scratch.replace(path)


def _from_new_tests(
    registry: Registry, history: Snapshot, eraser: Eraser, *, dry_run: bool
) -> Iterator[Path]:
    """Those that an operator accepted go by their hash, so each is accepted anew."""
    for path in sorted(registry.root.glob("accepted_tests/*.json")):
        new = eraser.from_test(old := Accepted.read(path))
        if new == old:
            continue
        yield path
        if not dry_run:
            for number, test in history.state.new_tests.items():
                if test.digest == path.stem:
                    registry.accept_test(number, new.as_text().encode(), test.reason)
            path.unlink()
