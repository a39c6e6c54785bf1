"""A whole run's figures, over all of its jobs."""

from typing import Any

from xtrain_dagster.base.markdown import escape, table
from xtrain_dagster.base.numbers import memory_text, seconds_text
from xtrain_dagster.store.entry import Metrics, Unlisted

_PHASES = {
    "productive_steps": "Steps that were kept",
    "repeated_steps": "Steps lost to an interruption",
    "validation": "Validation and tests",
    "saving": "Waiting for saves",
    "startup": "Start-up and loading",
    "other": "Everything else",
}


class TimeMetrics(Metrics):
    """A figure that is not known is None. The two shares then say why."""

    jobs: int
    steps_repeated: int | None = None
    tokens_per_second: float | None = None
    """Real tokens over the whole training loop, with its validation and saves."""
    tflops_per_device: float | None = None
    """Model FLOPs without padding, over the steps' own time."""
    peak_flops_share: float | None = None
    peak_flops_share_reason: Unlisted[str | None] = None
    peak_memory_bytes: int | None = None
    productive_share: float | None = None
    productive_share_reason: Unlisted[str | None] = None
    seconds: dict[str, float] = {}
    """The jobs' wall time, by what it went to."""


class Summary(TimeMetrics):
    notices: tuple[str, ...] = ()

    def metrics(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.model_dump(mode="json", exclude={"notices"}).items()
            if value is not None or not name.endswith("_reason")
        }

    def markdown(self) -> str:
        memory = self.peak_memory_bytes
        figures = [
            ("Real tokens a second", _shown(self.tokens_per_second, ",.0f")),
            ("TFLOP/s on each device", _shown(self.tflops_per_device, ".4g")),
            ("Share of peak FLOP/s", _shown(self.peak_flops_share, ".1%")),
            ("Peak memory", memory_text(memory) if memory else "not known"),
            ("Productive share of wall time", _shown(self.productive_share, ".1%")),
            ("Jobs", str(self.jobs)),
        ]
        parts = ["## Where the time went", table(["Figure", "Value"], figures)]
        if wall := sum(self.seconds.values()):
            phases = [
                (_PHASES[name], seconds_text(seconds), f"{seconds / wall:.1%}")
                for name, seconds in self.seconds.items()
            ]
            parts.append(table(["Phase", "Seconds", "Share"], phases))
        reasons = {"peak": self.peak_flops_share_reason, "productive": self.productive_share_reason}
        parts += [
            f"The {name} share is not known: {escape(reason)}."
            for name, reason in reasons.items()
            if reason
        ]
        return "\n\n".join(parts) + "\n"


def _shown(value: float | None, spec: str) -> str:
    return "not known" if value is None else format(value, spec)
