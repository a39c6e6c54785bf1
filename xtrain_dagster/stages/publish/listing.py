"""Turning a run's entries into a release, once, and seeing that it is where the recipe says."""

from collections.abc import Iterator
from dataclasses import replace

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.core.stage import Result
from xtrain_dagster.recipe.release import Publish
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.decision import UNGATED
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.publish.assembly import ReleaseDraft, add_release, repair_files
from xtrain_dagster.stages.publish.destinations.table import followers_of, publishers_of
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.sender import Sender, SendResult
from xtrain_dagster.stages.publish.stages import ListingMetrics, LocalStanding
from xtrain_dagster.stages.publish.survey import live_instead, survey, why_not_sent
from xtrain_dagster.store.entry import Output


def publish(draft: ReleaseDraft, sender: Sender) -> Result:
    registry, inputs = draft.invocation.registry, draft.inputs
    existing = registry.snapshot().holding(inputs.served.identity, inputs.serving_bundle.identity)
    release = existing or add_release(draft)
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
    repaired = repair_files(folder, draft.inputs, store)
    # Not only after a repair: an earlier run may have been killed between the two.
    is_pruned = not registry.snapshot().has_weights(release)
    if is_pruned and not damage_of(folder, release, SERVED, store):
        registry.mark_restored(release.number)
    return repaired


def _send(draft: ReleaseDraft, release: Release, sender: Sender) -> SendResult:
    invocation = draft.invocation
    outgoing = Outgoing.of(invocation.registry, release.number)
    if not (why_not := why_not_sent(invocation, outgoing)):
        publishers = publishers_of(invocation.recipe)
        return sender.deliver(invocation, publishers, outgoing, again=draft.send_again)
    done = SendResult()
    if live := live_instead(invocation, outgoing):
        followers = followers_of(invocation.recipe)
        done = sender.deliver(invocation, followers, live, again=draft.send_again)
    standings = survey(invocation, outgoing, why_not)
    if why_not == UNGATED and any(each.status == "not_sent" for each in standings.values()):
        raise GateRefusedError(
            f"Release {release.number} is made, and was not sent: {UNGATED}. Give the gate a "
            "task that counts, with eval.suites, eval.harness.tasks or data.eval_split."
        )
    return replace(done, standings=standings | done.standings)


def _unused(publish: Publish) -> Iterator[str]:
    x402 = publish.billing.x402
    if "billing" in publish.model_fields_set and not x402.pay_to:
        yield "publish.billing did not apply to xtrain serve, because x402.pay_to is not set."
    elif "receiver_via" in x402.model_fields_set:
        yield "publish.billing.x402.receiver_via did not apply, because pay_to is paid directly."
    if "chain_map_url" in publish.agenticplace.model_fields_set:
        yield "publish.agenticplace.chain_map_url did not apply, because a listing names no chain."
