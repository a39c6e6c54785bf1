"""Which earlier answers of a stage still stand, so that a rerun does nothing."""

from typing import NamedTuple

from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.release import Release


class Packaging(NamedTuple):
    settings: str
    """As in `Release.packaging`."""
    gates_off: frozenset[str]
    """The gates on the served weights that the recipe turns off."""


def already_judged(
    snapshot: Snapshot, stage: str, question: str, packaging: Packaging | None
) -> Release | None:
    """The release for which this stage answered this very question, if that answer stands.

    A gate's stands when the run can only arrive at an existing release (so a rerun after publishing
    or after a rollback does nothing), and when the weights are the live ones (so a new port does
    not run the gate again). Old weights in new packaging must face today's releases, and so must
    the unquantized form of the live release, which no later gate would compare with it.

    A stage before training has no `packaging`. Its answer stands for the live release, and for one
    that was rolled back in favour of the release that it had been compared with.
    """
    live = snapshot.state.live
    for release in reversed(snapshot.releases):
        judgement = release.judgements.get(stage)
        if not judgement or judgement.question != question:
            continue
        if packaging is None:
            stands = live in (release.number, judgement.references.get("live"))
        elif release.number == live:
            unpacks = packaging.gates_off & release.judgements.keys()
            stands = not unpacks and live not in snapshot.state.new_tests
        else:
            stands = release.packaging == packaging.settings
        if stands:
            return release
    return None
