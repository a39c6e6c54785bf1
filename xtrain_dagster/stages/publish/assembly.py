"""Filling a new release's folder."""

from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.files import link_file
from xtrain_dagster.releases.access import make_readable
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import ACCEPTED, RECEIPT, Release
from xtrain_dagster.stages.publish.draft import Draft
from xtrain_dagster.stages.publish.stages import PublishInputs
from xtrain_dagster.stages.receipt.contents import release_files
from xtrain_dagster.stages.receipt.keys import SigningKey, signing_key
from xtrain_dagster.stages.receipt.seal import sealed


def add_release(draft: Draft) -> Release:
    key = signing_key(draft.invocation.home)
    if not _receipt_holds(draft.inputs, key):
        draft.build_again(draft.inputs.receipt.manifest.kind)
    return draft.invocation.registry.add(
        draft.candidate,
        draft.state,
        lambda folder, number: sealed(_fill(folder, number, draft), key),
    )


def _receipt_holds(inputs: PublishInputs, key: SigningKey) -> bool:
    """An input that is built again keeps its identity, but not its timings, nor so its bytes."""
    receipt, files = read_receipt(inputs.receipt.path), release_files(inputs, inputs.receipt)
    hashes = {name: file.sha256 for name, file in files.items() if name != RECEIPT}
    return (receipt.files, receipt.key_id) == (hashes, key.public.id)


def _fill(folder: Path, number: int, draft: Draft) -> Release:
    inputs = draft.inputs
    files = release_files(inputs, inputs.receipt)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link_file(file.path, folder / name)
    make_readable(folder.parent, folder, *folder.rglob("*"))
    gate, last = [*draft.verdicts.items()][-1]
    refused = any(each.verdict == "fail" for each in draft.verdicts.values())
    return Release(
        recipe=draft.invocation.file.name,
        number=number,
        created_at=datetime.now(UTC),
        weights=inputs.served.identity,
        bundle=inputs.serving_bundle.identity,
        checkpoint=inputs.checkpoint.identity,
        base_model=draft.invocation.base_model(),
        training=draft.training,
        entries={name: entry.manifest.key for name, entry in draft.entries.items()},
        packaging=draft.packaging,
        judgements=draft.judgements,
        verdict="fail" if refused else last.verdict,
        scores=last.scores,
        override_reason=draft.override_reason,
        beats_champion=last.beats_champion and not refused,
        accepted=files[f"reports/{gate}/{ACCEPTED}"].sha256,
        receipt=files[RECEIPT].sha256,
    )
