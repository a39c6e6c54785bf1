"""Filling a new release's folder."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.files import link_file
from xtrain_dagster.models.weights import served_entry
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.pipeline.stage import Silence, run_build
from xtrain_dagster.publish.stages import PUBLISHED_LISTING
from xtrain_dagster.receipt.contents import release_files
from xtrain_dagster.receipt.keys import SigningKey, signing_key
from xtrain_dagster.receipt.record import read_receipt
from xtrain_dagster.receipt.seal import sealed
from xtrain_dagster.releases.access import make_readable
from xtrain_dagster.releases.release import ACCEPTED, RECEIPT, Release
from xtrain_dagster.store.entry import Entry


def add_release(run: Run, inputs: Mapping[str, Entry]) -> Release:
    key = signing_key(run.launch.home)
    if not _receipt_holds(inputs, key):
        run.force.add("receipt")
        run.materialize("receipt", lambda stage, job: run_build(stage.build, job, Silence()))
        inputs = {**inputs, "receipt": run.entries["receipt"]}
    return run.registry.add(
        run.candidate(PUBLISHED_LISTING.inputs),
        run.releases.state,
        lambda folder, number: sealed(_fill(folder, number, run, inputs), key),
    )


def _receipt_holds(inputs: Mapping[str, Entry], key: SigningKey) -> bool:
    """An input that is built again keeps its identity, but not its timings, nor so its bytes."""
    receipt = read_receipt(inputs["receipt"].path)
    files = {name: file.sha256 for name, file in release_files(inputs).items() if name != RECEIPT}
    return (receipt.files, receipt.key_id) == (files, key.public.id)


def _fill(folder: Path, number: int, run: Run, inputs: Mapping[str, Entry]) -> Release:
    assert run.start is not None, "the checkpoint has been found"
    files, gates = release_files(inputs), run.gates_before(PUBLISHED_LISTING)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link_file(file.path, folder / name)
    make_readable(folder.parent, folder, *folder.rglob("*"))
    verdicts = [run.verdict(gate) for gate in gates]
    refused = any(verdict.verdict == "fail" for verdict in verdicts)
    return Release(
        recipe=run.launch.file.name,
        number=number,
        created_at=datetime.now(UTC),
        weights=served_entry(inputs).identity,
        bundle=inputs["serving_bundle"].identity,
        checkpoint=inputs["checkpoint"].identity,
        base_model=run.launch.base_model(),
        training=run.start.training,
        entries={name: entry.manifest.key for name, entry in run.entries.items()},
        packaging=run.packaging.settings,
        judgements=run.judgements,
        verdict="fail" if refused else verdicts[-1].verdict,
        scores=verdicts[-1].scores,
        override_reason=run.override_reason(PUBLISHED_LISTING),
        beats_champion=verdicts[-1].beats_champion and not refused,
        accepted=files[f"reports/{gates[-1].name}/{ACCEPTED}"].sha256,
        receipt=files[RECEIPT].sha256,
    )
