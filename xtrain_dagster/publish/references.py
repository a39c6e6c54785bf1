"""Which earlier releases a gate compares a candidate with."""

from typing import NamedTuple

from xtrain_dagster.releases.registry import Snapshot
from xtrain_dagster.releases.release import Release, Role


class Packaging(NamedTuple):
    settings: str
    """As in `Release.packaging`."""
    quantizes: bool


def already_judged(
    snapshot: Snapshot, gate: str, question: str, packaging: Packaging
) -> Release | None:
    """The release for which this gate answered this very question, if that answer stands.

    It stands when the run can only arrive at an existing release (so a rerun after publishing or
    after a rollback does nothing), and when the weights are the live ones (so a new port does not
    run the gate again). Old weights in new packaging must face today's releases, and so must the
    unquantized form of the live release, which no later gate would compare with it.
    """
    for release in snapshot.releases:
        judgement = release.judgements.get(gate)
        unpacks = "quantized_weights" in release.judgements and not packaging.quantizes
        stands = release.packaging == packaging.settings or (
            release == snapshot.live and not unpacks
        )
        if judgement and judgement.question == question and stands:
            return release
    return None


def references_for(
    snapshot: Snapshot, gate: str, question: str, packaging: Packaging
) -> dict[Role, Release]:
    """The live release and the champion: today's, or those of the answer that stands."""
    roles: dict[Role, Release | None] = {"live": snapshot.live, "champion": snapshot.champion}
    if judged := already_judged(snapshot, gate, question, packaging):
        numbers = judged.judgements[gate].references
        then = {role: snapshot.numbered(number) for role, number in numbers.items()}
        at_hand = all(each and snapshot.has_weights(each) for each in then.values())
        roles = then if at_hand else roles
    return {role: release for role, release in roles.items() if release}
