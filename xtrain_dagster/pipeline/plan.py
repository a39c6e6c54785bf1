"""Which stages a run would build, and why."""

from dataclasses import replace
from typing import Literal

from xtrain_dagster.errors import GateRefusedError
from xtrain_dagster.models.weights import served_entry
from xtrain_dagster.pipeline.graph import lineage
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.publish.ledger import Ledger
from xtrain_dagster.publish.survey import Standing, hindrance_to, survey
from xtrain_dagster.record import Record
from xtrain_dagster.releases.release import Release
from xtrain_dagster.store.entry import Ingredients

Action = Literal["build", "reuse", "skip", "blocked", "depends"]


class Step(Record):
    action: Action
    """`depends`: it is built only if an earlier stage that is built gives a new result."""
    reason: str


def plan(run: Run, to: str) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    stages = lineage([to])
    for stage in stages:
        steps[stage.name] = _step(run, stage, steps)
    return {stage.name: steps[stage.name] for stage in stages if not stage.internal}


def plan_sending(run: Run, steps: dict[str, Step], *, send: bool) -> dict[str, Standing]:
    """What would go where. With sending on, a release that would be sent counts as built."""
    launch, step = replace(run.launch, send=send), steps["published_listing"]
    release = None
    if "serving_bundle" in run.entries and steps["serving_bundle"].action == "reuse":
        release = _release(run)
    parcel = Ledger(launch.home, run.registry, release.number).parcel() if release else None
    hindrance = hindrance_to(launch, release, run.releases)
    if step.action == "blocked":
        hindrance = step.reason
    standings = survey(launch, parcel, hindrance, again="published_listing" in run.force)
    due = [name for name, standing in standings.items() if standing.status == "due"]
    if release and due:
        reason = f"release {release.number} would be sent to {', '.join(due)}"
        steps["published_listing"] = Step(action="build", reason=reason)
    return standings


def _step(run: Run, stage: Stage[Pins], earlier: dict[str, Step]) -> Step:
    if reason := stage.skip(run.launch.recipe):
        return Step(action="skip", reason=reason)
    before = [each for each in lineage([*stage.inputs, *stage.waits_for]) if each.name in run.pins]
    if blocked := [earlier[each.name] for each in before if earlier[each.name].action == "blocked"]:
        return blocked[0]
    settled = [each for each in before if earlier[each.name].action == "reuse"]
    if reason := _objection(run, settled):
        return Step(action="blocked", reason=reason)
    # A check that has yet to run changes no key before the receipt's.
    open_ = [e for e in before if e not in settled and (not e.checks or e.name in stage.inputs)]
    if stage.name in run.force:
        return Step(action="build", reason="forced")
    if not open_ and not stage.stored:
        return _release_step(run)
    if not open_ and run.find(stage):
        return Step(action="reuse", reason="nothing it reads has changed")
    if stage.stored and (changes := _changes(run, stage, settled=not open_)):
        return Step(action="build", reason=changes)
    nearest = [each.name for each in open_ if not each.internal] or ["the evaluation's items"]
    return Step(action="depends", reason=f"only if {nearest[-1]} comes out different")


def _objection(run: Run, settled: list[Stage[Pins]]) -> str | None:
    names = {each.name for each in settled}
    whole = [name for name in names if names >= {e.name for e in lineage([name])} & run.pins.keys()]
    try:
        if run.decision(whole).allowed:
            return None
        is_data = run.candidate(whole).data_objection is not None
    except GateRefusedError:
        is_data = False
    return "the data looks wrong" if is_data else "the gate refused these weights"


def _release(run: Run) -> Release | None:
    weights, bundle = served_entry(run.entries).identity, run.entries["serving_bundle"].identity
    return run.releases.holding(weights, bundle)


def _release_step(run: Run) -> Step:
    if release := _release(run):
        return Step(action="reuse", reason=f"these weights and bundle are release {release.number}")
    return Step(action="build", reason=f"would be release {run.releases.state.latest + 1}")


def _changes(run: Run, stage: Stage[Pins], *, settled: bool) -> str:
    """What differs from the entry this recipe last used. Unsettled inputs are not compared."""
    note = run.last_key_file(stage)
    last = (
        run.launch.store.get(stage.name, note.read_text(encoding="utf-8"))
        if note.exists()
        else None
    )
    if last is None:
        return "not built yet"
    then = last.manifest.ingredients
    now = (run.ingredients(stage) if settled else None) or Ingredients(
        version=stage.version,
        settings=stage.settings(run.launch.recipe),
        pinned={**then.pinned, **run.pins[stage.name].content()},
        inputs=then.inputs,
    )
    changes = [
        f"{name}: {then.settings.get(name)!s:.40} → {now.settings.get(name)!s:.40}"
        for name in {**then.settings, **now.settings}
        if then.settings.get(name) != now.settings.get(name)
    ]
    old, new = {**then.pinned, **then.inputs}, {**now.pinned, **now.inputs}
    changes += [f"{name} changed" for name in {**old, **new} if old.get(name) != new.get(name)]
    if then.version != now.version:
        changes.append("xtrain builds this stage differently now")
    return "; ".join(changes)
