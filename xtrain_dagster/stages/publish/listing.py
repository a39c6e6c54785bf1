"""Turning a run's entries into a release, once, and seeing that it is where the recipe says."""

import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.base.files import link_file
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Result
from xtrain_dagster.recipe.release import Publish
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.decision import UNGATED, Candidate
from xtrain_dagster.releases.history import State
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import ACCEPTED, RECEIPT, Judgement, Release, Training
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.sender import Sender, SendResult
from xtrain_dagster.stages.publish.stages import ListingMetrics, LocalStanding, PublishInputs
from xtrain_dagster.stages.publish.survey import survey, why_not_sent
from xtrain_dagster.stages.receipt.contents import release_files
from xtrain_dagster.store.entry import Entry, Output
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


def publish(draft: ReleaseDraft, sender: Sender) -> Result:
    registry, inputs = draft.invocation.registry, draft.inputs
    existing = registry.snapshot().holding(inputs.served.identity, inputs.serving_bundle.identity)
    release = existing or _add_release(draft)
    notices = []
    if existing and (repaired := _restore(existing, draft)):
        notices.append(f"Release {release.number} got back {', '.join(repaired)}.")
    live = registry.snapshot().state.live
    if live != release.number:
        notices.append(
            f"This recipe and data made release {release.number}, and release {live} is live. "
            f"To change that: xtrain rollback {draft.invocation.file.name} --to {release.number}"
        )
    if release.verdict == "ungated":
        notices.append(f"Release {release.number} is ungated: no task or validation set judged it.")
    done = _send(draft, release, sender)
    for name, standing in done.standings.items():
        if standing.reason:
            field = name.replace("_fallback", ".fallback_model")
            notices.append(f"publish.{field} did not apply, because {standing.reason}.")
    if draft.invocation.send and not done.standings:
        notices.append("Nothing was sent, because the recipe names no destination under publish.")
    metrics = ListingMetrics(
        release=release.number,
        live=live == release.number,
        verdict=release.verdict,
        destinations={"local": LocalStanding(), **done.standings},
        sent=tuple(done.sent),
    ).model_dump(mode="json", exclude_none=True)
    notices += [*done.notices, *_unused(draft.invocation.recipe.publish)]
    output = Output(identity=f"release-{release.number}", metrics=metrics, notices=tuple(notices))
    is_new = done.sent or not existing
    return Result("built" if is_new else "reused", output, registry.folder(release.number))


def _restore(release: Release, draft: ReleaseDraft) -> list[str]:
    """Undo what a kill, damage or `xtrain gc` did to a release. Gives the files it got back."""
    registry, store = draft.invocation.registry, draft.invocation.store
    registry.mend_link()
    folder = registry.folder(release.number)
    repaired = _repair_files(folder, draft.inputs, store)
    # Not only after a repair: an earlier run may have been killed between the two.
    is_pruned = not registry.snapshot().has_weights(release)
    if is_pruned and not damage_of(folder, release, SERVED, store):
        registry.mark_restored(release.number)
    return repaired


def _send(draft: ReleaseDraft, release: Release, sender: Sender) -> SendResult:
    invocation = draft.invocation
    outgoing = Outgoing.of(invocation.registry, release.number)
    if not (why_not := why_not_sent(invocation, outgoing)):
        return sender.deliver(invocation, release.number, again=draft.send_again)
    standings = survey(invocation, outgoing, why_not)
    if why_not == UNGATED and any(each.status == "not_sent" for each in standings.values()):
        raise GateRefusedError(
            f"Release {release.number} is made, and was not sent: {UNGATED}. Give the gate a "
            "task that counts, with eval.suites, eval.harness.tasks or data.eval_split."
        )
    return SendResult(standings)


def _unused(publish: Publish) -> Iterator[str]:
    x402 = publish.billing.x402
    if "billing" in publish.model_fields_set and not x402.pay_to:
        yield "publish.billing did not apply to xtrain serve, because x402.pay_to is not set."
    elif "receiver_via" in x402.model_fields_set:
        yield "publish.billing.x402.receiver_via did not apply, because pay_to is paid directly."
    if "chain_map_url" in publish.agenticplace.model_fields_set:
        yield "publish.agenticplace.chain_map_url did not apply, because a listing names no chain."


def _add_release(draft: ReleaseDraft) -> Release:
    from xtrain_dagster.stages.receipt.keys import signing_key  # It loads cryptography.

    key = signing_key(draft.invocation.home)
    if not _receipt_holds(draft.inputs, key.public.id):
        draft.build_again(draft.inputs.receipt.manifest.kind)
    return draft.invocation.registry.add(
        draft.candidate,
        draft.state,
        lambda folder, number: _fill(folder, number, draft).signed(key.sign),
    )


def _repair_files(release: Path, inputs: PublishInputs, store: Store) -> list[str]:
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


def _make_readable(*paths: Path) -> None:
    """For a server that runs as another user. safetensors writes for the owner alone.

    It is the home that keeps other users out.
    """
    for path in paths:
        mode = stat.S_IMODE(path.stat().st_mode)
        wanted = mode | (0o555 if mode & stat.S_IXUSR else 0o444)
        if wanted != mode:
            path.chmod(wanted)
