"""Turning a run's entries into a release, once, and seeing that it is where the recipe says."""

from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from xtrain_dagster.errors import GateRefusedError
from xtrain_dagster.models.weights import served_entry
from xtrain_dagster.pipeline.run import Result, Run
from xtrain_dagster.publish.courier import Courier, Round
from xtrain_dagster.publish.ledger import Ledger
from xtrain_dagster.publish.repair import repair_files
from xtrain_dagster.publish.stages import PUBLISHED_LISTING
from xtrain_dagster.publish.survey import hindrance_to, survey
from xtrain_dagster.recipe.release import Publish
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.decision import UNGATED
from xtrain_dagster.releases.release import Release
from xtrain_dagster.store.entry import Entry, Output


def publish(run: Run, inputs: Mapping[str, Entry], courier: Courier) -> Result:
    weights, bundle = served_entry(inputs).identity, inputs["serving_bundle"].identity
    existing = run.registry.snapshot().holding(weights, bundle)
    notices = []
    if existing:
        release = existing
        run.registry.mend_link()
        folder = run.registry.folder(existing.number)
        if repaired := repair_files(folder, inputs, run.launch.store):
            notices.append(f"Release {existing.number} got back {', '.join(repaired)}.")
        # Not only after a repair: an earlier run may have been killed between the two.
        is_pruned = not run.registry.snapshot().has_weights(existing)
        if is_pruned and not damage_of(folder, existing, SERVED, run.launch.store):
            run.registry.mark_restored(existing.number)
    else:
        from xtrain_dagster.publish.assembly import add_release  # It loads cryptography.

        release = add_release(run, inputs)

    live = run.registry.snapshot().state.live
    if live != release.number:
        notices.append(
            f"This recipe and data made release {release.number}, and release {live} is live. "
            f"To change that: xtrain rollback {run.launch.file.name} --to {release.number}"
        )
    if release.verdict == "ungated":
        notices.append(f"Release {release.number} is ungated: no task or validation set judged it.")
    done = _send(run, release, courier)
    destinations: dict[str, JsonValue] = {"local": {"status": "published"}}
    for name, standing in done.standings.items():
        destinations[name] = standing.model_dump(exclude_none=True)
        if standing.reason:
            field = name.replace("_fallback", ".fallback_model")
            notices.append(f"publish.{field} did not apply, because {standing.reason}.")
    if run.launch.send and not done.standings:
        notices.append("Nothing was sent, because the recipe names no destination under publish.")
    metrics: dict[str, JsonValue] = {
        "release": release.number,
        "live": live == release.number,
        "verdict": release.verdict,
        "destinations": destinations,
        "sent": [*done.sent],
    }
    notices += [*done.notices, *_unused(run.launch.recipe.publish)]
    output = Output(identity=f"release-{release.number}", metrics=metrics, notices=tuple(notices))
    is_new = done.sent or not existing
    return Result("built" if is_new else "reused", output, run.registry.folder(release.number))


def _send(run: Run, release: Release, courier: Courier) -> Round:
    ledger = Ledger(run.launch.home, run.registry, release.number)
    hindrance = hindrance_to(run.launch, release, run.registry.snapshot())
    if not hindrance:
        return courier.deliver(run.launch.recipe, ledger, again=PUBLISHED_LISTING.name in run.force)
    standings = survey(run.launch, ledger.parcel(), hindrance)
    if hindrance == UNGATED and any(each.status == "not_sent" for each in standings.values()):
        raise GateRefusedError(
            f"Release {release.number} is made, and was not sent: {UNGATED}. Give the gate a "
            "task that counts, with eval.suites, eval.harness.tasks or data.eval_split."
        )
    return Round(standings)


def _unused(publish: Publish) -> Iterator[str]:
    x402 = publish.billing.x402
    if "billing" in publish.model_fields_set and not x402.pay_to:
        yield "publish.billing did not apply to xtrain serve, because x402.pay_to is not set."
    elif "receiver_via" in x402.model_fields_set:
        yield "publish.billing.x402.receiver_via did not apply, because pay_to is paid directly."
    if "chain_map_url" in publish.agenticplace.model_fields_set:
        yield "publish.agenticplace.chain_map_url did not apply, because a listing names no chain."
