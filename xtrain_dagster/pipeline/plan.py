"""Which stages a run would build, and why."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Literal

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.pipeline.automation.set_aside import left_out_of
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.quarantine import READERS
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.data.quarantine.wording import QuarantinedFile
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.survey import Standing, survey, why_not_sent
from xtrain_dagster.store.entry import Ingredients

Action = Literal["build", "reuse", "skip", "blocked", "depends"]


class PlannedStage(Record):
    action: Action
    """`depends`: it is built only if an earlier stage that is built gives a new result."""
    reason: str


def plan(run: Run, to: str) -> dict[str, PlannedStage]:
    shown = STAGES.assets_of(run.invocation.recipe)
    return {name: step for name, step in every_step(run, to).items() if STAGES[name] in shown}


def every_step(run: Run, to: str) -> dict[str, PlannedStage]:
    """With the stages that have no asset."""
    steps: dict[str, PlannedStage] = {}
    for stage in STAGES.lineage([to]):
        steps[stage.name] = _step(run, stage, steps)
    return steps


def quarantined(run: Run) -> tuple[QuarantinedFile, ...]:
    """What earlier runs have set aside, and today's data still has."""
    if not run.screening or run.find(SOURCE_ROWS):
        return run.quarantined
    with redirect_stdout(sys.stderr):  # A user's transform may print.
        return left_out_of(run.screening.sources, run.invocation.file, run.invocation.home)


def plan_sending(run: Run, steps: dict[str, PlannedStage], *, send: bool) -> dict[str, Standing]:
    """What would go where. With sending on, a release that would be sent counts as built."""
    last = STAGES.last.name
    invocation, step = replace(run.invocation, send=send), steps[last]
    made = [stage for stage in run.lineage(steps) if stage.serves and not stage.internal]
    is_stored = all(steps[stage.name].action == "reuse" for stage in made)
    release = _release(run) if is_stored else None
    outgoing = Outgoing(release, run.gates.registry, run.gates.releases) if release else None
    why_not = why_not_sent(invocation, outgoing)
    if step.action == "blocked":
        why_not = step.reason
    standings = survey(invocation, outgoing, why_not, again=last in run.force)
    due = [name for name, standing in standings.items() if standing.status == "due"]
    if release and due:
        reason = f"release {release.number} would be sent to {', '.join(due)}"
        steps[last] = PlannedStage(action="build", reason=reason)
    return standings


def _step(run: Run, stage: Stage[Pins], earlier: dict[str, PlannedStage]) -> PlannedStage:
    if reason := stage.skip(run.invocation.recipe):
        return PlannedStage(action="skip", reason=reason)
    if run.screening and stage.name in READERS and (files := run.screening.due()):
        reason = f"data.quarantine sets aside the new rows of {first_few(files)}, if it can"
        return PlannedStage(action="build", reason=reason)
    before, keyed = run.lineage(STAGES.needs(stage)), STAGES.needs(stage, awaited=False)
    if blocked := [earlier[each.name] for each in before if earlier[each.name].action == "blocked"]:
        return blocked[0]
    settled = [each for each in before if earlier[each.name].action == "reuse"]
    if reason := _objection(run, settled):
        return PlannedStage(action="blocked", reason=reason)
    # A check that has yet to run changes no key before the receipt's.
    unsettled = [e for e in before if e not in settled and (not e.checks or e.name in keyed)]
    # Nor does an optional stage that is only waited for, as the judge's test is by training.
    deciding = STAGES.lineage(keyed, awaited=False)
    unsettled = [each for each in unsettled if not each.optional or each in deciding]
    if stage.name in run.force:
        return PlannedStage(action="build", reason="forced")
    if not unsettled and stage.releases:
        return _release_step(run)
    if not unsettled and run.find(stage):
        return PlannedStage(action="reuse", reason="nothing it reads has changed")
    if not stage.releases and (changes := _changes(run, stage, settled=not unsettled)):
        return PlannedStage(action="build", reason=changes)
    nearest = [each.name for each in unsettled if not each.internal] or ["the evaluation's items"]
    return PlannedStage(action="depends", reason=f"only if {nearest[-1]} comes out different")


def _objection(run: Run, settled: list[Stage[Pins]]) -> str | None:
    names = {each.name for each in settled}
    whole = [name for name in names if names >= {e.name for e in run.lineage([name])}]
    try:
        if run.gates.decision(whole).allowed:
            return None
        is_data = run.gates.candidate(whole).data_objection is not None
    except GateRefusedError:
        is_data = False
    return "the data looks wrong" if is_data else "the gate refused these weights"


def _release(run: Run) -> Release | None:
    served = run.gates.served(run.lineage(run.pins))
    return run.gates.releases.holding(*served) if served else None


def _release_step(run: Run) -> PlannedStage:
    if release := _release(run):
        reason = f"these weights and bundle are release {release.number}"
        return PlannedStage(action="reuse", reason=reason)
    number = run.gates.releases.state.latest + 1
    return PlannedStage(action="build", reason=f"would be release {number}")


def _changes(run: Run, stage: Stage[Pins], *, settled: bool) -> str:
    """What differs from the entry this recipe last used. Unsettled inputs are not compared."""
    last = last_entry(run.invocation.home, run.invocation.file.name, stage.name)
    if last is None:
        return "not built yet"
    then = last.manifest.ingredients
    now = (run.ingredients(stage) if settled else None) or Ingredients(
        version=stage.version,
        settings=stage.settings(run.invocation.recipe),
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
