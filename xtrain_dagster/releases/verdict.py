"""The part of a gate's report.json that later stages rely on."""

from typing import ClassVar, Literal

from xtrain_dagster.base.errors import GateRefusedError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.record import Stored
from xtrain_dagster.store.entry import Entry

REPORT = "report.json"


class Verdict(Stored):
    """The full report extends this record."""

    FORMAT: ClassVar[int] = 4

    verdict: Literal["pass", "fail", "ungated"]
    weights: str
    """The identity of the weights that were judged."""
    reasons: tuple[str, ...] = ()
    """For a refusal, one sentence for each cause, with the task and its numbers."""
    scores: dict[str, float] = {}
    """The judged weights' finite scores, by task."""
    beats_champion: bool = False
    report_only: bool = False
    """The recipe has tasks, and lets none of them refuse a model."""
    against_live: tuple[str, ...] = ()
    """One sentence for each task."""
    live_fails: tuple[str, ...] = ()
    """Set when today's test would refuse the live release too."""
    new_data: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()

    @property
    def explanation(self) -> str:
        """Of a refusal: what got worse, what is new in the data, and what to do."""
        parts = {
            "What got worse:": (*self.reasons, *self.live_fails),
            "What is new in the data:": self.new_data,
            "What to do:": self.advice,
        }
        return "\n".join("\n  ".join([title, *lines]) for title, lines in parts.items() if lines)


def read_verdict(gate: Entry, weights: str) -> Verdict:
    """The gate's verdict on exactly these weights. Anything less is a refusal."""
    path, stage = gate.path / REPORT, gate.manifest.kind
    remedy = f"Run again with --force {stage}."
    try:
        intact = hash_file(path) == gate.manifest.files[REPORT].sha256
        verdict = Verdict.read(path)
    except (OSError, KeyError, ValueError):
        raise GateRefusedError(f"Refused: {path} cannot be read. {remedy}") from None
    if not intact:
        raise GateRefusedError(f"Refused: {path} changed after it was written. {remedy}")
    if verdict.weights != weights:
        raise GateRefusedError(f"Refused: {path} judged other weights than these. {remedy}")
    return verdict
