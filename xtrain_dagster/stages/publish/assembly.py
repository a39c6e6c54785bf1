"""Filling a new release's folder, and repairing an old one's."""

import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.files import link_file
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.decision import Candidate
from xtrain_dagster.releases.history import State
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import ACCEPTED, RECEIPT, Judgement, Release, Training
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.evaluate.figures import GateMetrics
from xtrain_dagster.stages.publish.stages import PublishInputs
from xtrain_dagster.stages.receipt.contents import release_files
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.store.store import Store


@dataclass(frozen=True)
class ReleaseDraft:
    """All that a run knows of the release that it would make."""

    invocation: Invocation
    state: State
    """The registry's, as the gates saw it."""
    entries: Mapping[str, Entry]
    candidate: Candidate
    verdicts: Mapping[str, Verdict]
    """By gate, in the order they ran."""
    judgements: dict[str, Judgement]
    training: Training
    packaging: str
    override_reason: str | None
    send_again: bool
    build_again: Callable[[str], None]
    """Replaces a stage's result in `entries`."""

    @property
    def inputs(self) -> PublishInputs:
        return PublishInputs(self.entries)


def add_release(draft: ReleaseDraft) -> Release:
    from xtrain_dagster.stages.receipt.keys import signing_key  # It loads cryptography.

    key = signing_key(draft.invocation.home)
    if not _receipt_holds(draft.inputs, key.public.id):
        draft.build_again(draft.inputs.receipt.manifest.kind)
    return draft.invocation.registry.add(
        draft.candidate,
        draft.state,
        lambda folder, number: _fill(folder, number, draft).signed(key.sign),
    )


def repair_files(release: Path, inputs: PublishInputs, store: Store) -> list[str]:
    """Take from the store the files that it has lost, to damage or to `xtrain gc`."""
    recorded, stored = read_receipt(release).files, release_files(inputs, inputs.receipt)
    doubtful = [
        name
        for name, (source, sha256) in stored.items()
        if recorded.get(name) == sha256
        and not ((release / name).is_file() and (release / name).samefile(source))
    ]
    present = [name for name in doubtful if (release / name).is_file()]
    hashes = store.digests([release / name for name in present]) if present else []
    sound = {name for name, sha256 in zip(present, hashes, strict=True) if sha256 == recorded[name]}
    repaired = [name for name in doubtful if name not in sound]
    for name in repaired:
        target = release / name
        # Outside the release, where a kill could leave a file that no receipt names.
        scratch = release.with_name(".repair")
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.unlink(missing_ok=True)
        link_file(stored[name].path, scratch)
        _make_readable(scratch)
        scratch.replace(target)
    return repaired


def _receipt_holds(inputs: PublishInputs, key_id: str) -> bool:
    """An input that is built again keeps its identity, but not its timings, nor so its bytes."""
    receipt, files = read_receipt(inputs.receipt.path), release_files(inputs, inputs.receipt)
    hashes = {name: file.sha256 for name, file in files.items() if name != RECEIPT}
    return (receipt.files, receipt.key_id) == (hashes, key_id)


def _fill(folder: Path, number: int, draft: ReleaseDraft) -> Release:
    inputs = draft.inputs
    files = release_files(inputs, inputs.receipt)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link_file(file.path, folder / name)
    _make_readable(folder.parent, folder, *folder.rglob("*"))
    gate, last = [*draft.verdicts.items()][-1]
    refused = any(each.verdict == "fail" for each in draft.verdicts.values())
    receipt = read_receipt(inputs.receipt.path)
    tasks = GateMetrics.of(receipt.stages[gate]).tasks.items()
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
        agreement_with={name: task.agreement_with for name, task in tasks if task.agreement_with},
        judged_by={name: task.judge for name, task in tasks if task.judge},
        written_rows=receipt.written_rows,
        override_reason=draft.override_reason,
        beats_champion=last.beats_champion and not refused,
        accepted=files[f"reports/{gate}/{ACCEPTED}"].sha256,
        receipt=files[RECEIPT].sha256,
    )


def _make_readable(*paths: Path) -> None:
    """For a server that runs as another user. safetensors writes for the owner alone.

    It is the home that keeps other users out.
    """
    for path in paths:
        mode = stat.S_IMODE(path.stat().st_mode)
        wanted = mode | (0o555 if mode & stat.S_IXUSR else 0o444)
        if wanted != mode:
            path.chmod(wanted)
