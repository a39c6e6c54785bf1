"""The one decision on whether weights may go live. It reads no file and changes nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.manner import Manner
from xtrain_dagster.releases.release import Release

UNGATED = "an ungated model never leaves the machine"


@dataclass(frozen=True)
class Evidence:
    """What one gate found."""

    gate: str
    comparison: str
    """The key of the gate's result. It stands for these weights, items, rules and releases."""
    weights: str
    verdict: Literal["pass", "fail", "ungated"]
    live: int | None
    """The live release that it compared them with."""
    explanation: str = ""
    """For a refusal: what got worse, and what to do."""
    report_only: bool = False
    """It is ungated because the recipe says that its tasks are only to be reported."""


@dataclass(frozen=True)
class Override:
    reason: str
    refusals: frozenset[str]
    """The ids of the objections that earlier runs raised. It excuses no others."""


@dataclass(frozen=True)
class Candidate:
    """New weights, with the evidence that a run has so far."""

    recipe: str
    checkpoint: str | None = None
    gates: tuple[Evidence, ...] = ()
    data_objection: str | None = None
    """What the check of the data found, unless someone has accepted it."""
    served: tuple[str, str] | None = None
    """The identities of the served weights and of their bundle, once both are made."""
    override: Override | None = None
    manner: Manner | None = None
    """Known with `served`."""
    earlier_manners: Mapping[int, Manner | None] = field(default_factory=dict)
    """Of the live release and of those that were rolled back, by number."""


@dataclass(frozen=True)
class Existing:
    """A release that is to be live again, sent out or trained on from."""

    release: Release
    purpose: Literal["rollback", "send", "warm start"]
    damage: str | None = None
    """Its first file that differs from its receipt."""


@dataclass(frozen=True)
class Objection:
    text: str
    id: str | None = None
    """By which an operator can override it. Without one, nobody can."""


@dataclass(frozen=True)
class Decision:
    objection: Objection | None
    override_reason: str | None = None
    """Why an objection did not count."""

    @property
    def allowed(self) -> bool:
        return self.objection is None


def decide(request: Candidate | Existing, history: Snapshot) -> Decision:
    if isinstance(request, Existing):
        text = _against_existing(request, history)
        return Decision(Objection(text) if text else None)
    reason = None
    for objection in _against_candidate(request, history):
        if (excuse := _excuse(objection, request, history)) is None:
            return Decision(objection)
        reason = reason or excuse
    return Decision(None, reason)


def _against_existing(request: Existing, history: Snapshot) -> str | None:
    release, number = request.release, request.release.number
    if request.purpose != "rollback" and number != history.state.live:
        return f"release {number} is not live"
    if not history.has_weights(release):
        return f"the weights of release {number} were removed to free space"
    if request.damage:
        return f"release {number} is damaged: {request.damage}"
    return UNGATED if request.purpose == "send" and release.verdict == "ungated" else None


def _against_candidate(candidate: Candidate, history: Snapshot) -> Iterator[Objection]:
    if candidate.data_objection:
        yield Objection(candidate.data_objection)
    live = history.live
    stays = f" Release {live.number} stays live." if live else ""
    for each in candidate.gates:
        if each.verdict == "fail":
            opening = f"The gate at {each.gate} refused these weights, so nothing was published."
            yield Objection(f"{opening}{stays}\n{each.explanation}", each.comparison)
    if candidate.served is None or history.holding(*candidate.served):
        return  # Nothing is about to be released.
    weights = candidate.served[0]
    if not candidate.gates or candidate.gates[-1].weights != weights:
        yield Objection(f"Refused: no gate has judged the weights that would be served.{stays}")
    elif live:
        yield from _against_replacing(live, candidate, weights, history)


def _against_replacing(
    live: Release, candidate: Candidate, weights: str, history: Snapshot
) -> Iterator[Objection]:
    last = candidate.gates[-1]
    for each in candidate.gates:
        is_its_own = each.comparison == live.entries.get(each.gate)
        if each.live != live.number and not (
            is_its_own and (each is not last or weights == live.weights)
        ):
            yield Objection(
                f"Refused: the gate has not compared these weights with release {live.number}, "
                f"which is live. Run again with --force {each.gate}."
            )
    mine, current = candidate.manner, candidate.earlier_manners.get(live.number)
    answers_alike = (mine and mine.answering) == (current and current.answering)
    if history.lost_champion and not (weights == live.weights and answers_alike):
        fate = "damaged" if history.lost_champion in history.damaged else "gone"
        yield Objection(
            f"Refused: release {history.lost_champion}, the champion, is {fate}, so nothing can "
            "be compared with it. Restore it, or let the live release take its place: "
            f'xtrain run {candidate.recipe} --accept-test "WHY"',
            f"no-champion-{last.comparison}",
        )
    if last.verdict == "ungated" and live.verdict != "ungated" and not last.report_only:
        yield Objection(
            f"Refused: no task judged these weights, and one did judge release {live.number}, "
            "which stays live. Give the recipe its test back.",
            f"ungated-{last.comparison}",
        )
    for number in history.state.rolled_back:
        if what := _brought_back(number, live, candidate, weights, history):
            yield Objection(
                f"Refused: these are {what} of release {number}, which was rolled back. "
                f"Release {live.number} stays live. To undo the rollback: "
                f"xtrain rollback {candidate.recipe} --to {number}",
                f"rolled-back-{last.comparison}",
            )
            return


def _brought_back(
    number: int, live: Release, candidate: Candidate, weights: str, history: Snapshot
) -> str | None:
    """What the candidate shares with that rolled-back release, and not with the live one."""
    undone = history.numbered(number) or history.damaged.get(number)
    if not undone or (undone.weights != weights and undone.checkpoint != candidate.checkpoint):
        return None
    is_retrained = candidate.checkpoint != live.checkpoint
    if weights != live.weights and (undone.weights == weights or is_retrained):
        return "the weights"
    mine, current = candidate.manner, candidate.earlier_manners.get(live.number)
    if mine is None or mine == current:
        return None
    theirs = candidate.earlier_manners.get(number) or mine  # In doubt, the live release stays.
    if current and mine.answering == current.answering:
        return "the weights and the calibration" if theirs == mine else None
    is_theirs = theirs.answering == mine.answering
    return "the weights and the system prompt, labels, schema and cap" if is_theirs else None


def _excuse(objection: Objection, candidate: Candidate, history: Snapshot) -> str | None:
    """An operator overrides this very objection now, or did when a release was made from it."""
    if objection.id is None:
        return None
    for release in history.releases:
        if release.override_reason and objection.id in release.entries.values():
            return release.override_reason
    override = candidate.override
    return override.reason if override and objection.id in override.refusals else None
