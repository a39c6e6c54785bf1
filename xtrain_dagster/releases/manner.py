"""What tells releases of the same weights apart for their clients."""

from pathlib import Path
from typing import NamedTuple

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.record import Stored
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.releases.released import served_answering

CALIBRATED_ON = "calibrated_on.json"
"""Where the answers are labels: among a gate's reports, and the last gate's in the bundle."""


class CalibratedOn(Stored):
    """It stands for a calibration, whose own last digits depend on how the items were batched."""

    items: str
    """A hash of them, with their answers and their metric."""


class Manner(NamedTuple):
    answering: Answering
    calibrated_on: CalibratedOn | None


def calibrated_on(folder: Path) -> CalibratedOn | None:
    """From the folder of a gate or of a bundle."""
    path = folder / CALIBRATED_ON
    return CalibratedOn.read(path) if path.exists() else None


def manner_of(release: Path) -> Manner | None:
    """None for a release that is damaged."""
    try:
        return Manner(served_answering(release), calibrated_on(release / "bundle"))
    except (XtrainError, OSError, ValueError):
        return None
