"""What `eval_report` leaves for the quantized gate, which then need not load the live release."""

from contextlib import suppress
from datetime import datetime

from xtrain_dagster.base.record import Stored
from xtrain_dagster.traffic.shadow_files import ShadowFiles


class LiveAnswers(Stored):
    """They may quote the prompts, so they lie with the captures and expire with them."""

    release: int
    captures: tuple[tuple[str, int], ...]
    """The id and the choice of each."""
    texts: dict[str, str]
    notes: tuple[str, ...]
    """On what the sample left out."""

    def leave(self, files: ShadowFiles, gate: str, oldest: datetime) -> None:
        with suppress(OSError, ValueError):  # The next gate then asks again.
            self.write(files.path(oldest, f"{gate}.json"))


def take_live_answers(files: ShadowFiles, gate: str, release: int) -> LiveAnswers | None:
    with suppress(OSError, ValueError):
        if path := files.find(f"{gate}.json"):
            left = LiveAnswers.read(path)
            path.unlink()
            return left if left.release == release else None
    return None
