"""Adds up the journal's lines, those of killed jobs too, into a summary."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from xtrain_dagster.telemetry.journal import Line
from xtrain_dagster.telemetry.summary import Summary

_PHASE_OF_SPAN = {
    "validation_loop": "validation",
    "testing_loop": "validation",
    "checkpoint_save_sync": "saving",
    "checkpoint_save_async": "saving",
}


@dataclass
class _JobTotals:
    """A killed job closed no span, so each of its times runs to its last line."""

    started: int
    last: int
    first_step: int | None = None
    loop_started: int | None = None
    loop_stopped: int | None = None
    world_size: float = 1
    peak_tflops: float | None = None
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    step_seconds: "array[float]" = field(default_factory=lambda: array("d"))
    tokens: float | None = None
    flops: float | None = None
    phases: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def loop_seconds(self) -> float:
        if self.loop_started is None:
            return 0
        return ((self.loop_stopped or self.last) - self.loop_started) / 1000

    @property
    def startup_seconds(self) -> float:
        end = self.last if self.loop_started is None else self.loop_started
        return max(0, (end - self.started) / 1000 - self.phases["before_the_loop"])

    @property
    def device_seconds(self) -> float:
        return sum(self.step_seconds) * self.world_size


class Totals:
    def __init__(self) -> None:
        self._jobs: dict[str, _JobTotals] = {}
        self._peak_memory = 0

    def add(self, line: Line) -> None:
        if line.job not in self._jobs:
            self._jobs[line.job] = _JobTotals(line.timestamp_msec, line.timestamp_msec)
        job = self._jobs[line.job]
        job.last = line.timestamp_msec
        self._peak_memory = max(self._peak_memory, int(line.number("peak_memory_bytes") or 0))
        match line.kind, line.name:
            case "event", "training_step":
                job.steps.append(line.step)
                job.step_seconds.append(line.number("seconds") or 0)
                if (tokens := line.number("tokens")) is not None:
                    job.tokens = (job.tokens or 0) + tokens
                if (flops := line.number("flops")) is not None:
                    job.flops = (job.flops or 0) + flops
            case "event", "one_logger_initialization":
                job.world_size = line.number("world_size") or 1
            case "event", "update_training_telemetry_config":
                job.peak_tflops = line.number("peak_tflops")
            case "span_start", "training_loop":
                job.first_step, job.loop_started = line.step, line.timestamp_msec
            case "span_stop", "training_loop":
                job.loop_stopped = line.timestamp_msec
            case "span_stop", name if name in _PHASE_OF_SPAN:
                seconds = (line.number("duration_msec") or 0) / 1000
                job.phases[_PHASE_OF_SPAN[name]] += seconds
                if job.loop_started is None:
                    job.phases["before_the_loop"] += seconds

    def summary(self, no_peak_reason: str) -> Summary:
        jobs = list(self._jobs.values())
        counted = [job for job in jobs if job.tokens is not None]
        tokens = sum(job.tokens or 0 for job in counted)
        return Summary.model_validate(
            {
                "jobs": len(jobs),
                "tokens_per_second": _ratio(tokens, sum(job.loop_seconds for job in counted)),
                "peak_memory_bytes": self._peak_memory or None,
                **_throughput(jobs, no_peak_reason),
                **_wall_time(jobs),
            }
        )


def _throughput(jobs: list[_JobTotals], no_peak_reason: str) -> dict[str, object]:
    counted = [job for job in jobs if job.flops is not None]
    tflops = sum(job.flops or 0 for job in counted) / 1e12
    rate = _ratio(tflops, sum(job.device_seconds for job in counted))
    if rate is None:
        timed = any(job.device_seconds for job in jobs)
        reason = "is_log_throughput_enabled is false" if timed else "no step was timed"
        return {"peak_flops_share_reason": reason}
    if not all(job.peak_tflops for job in counted):
        if jobs[-1].peak_tflops:
            no_peak_reason = "an earlier job of this run did not know its device's peak"
        return {"tflops_per_device": rate, "peak_flops_share_reason": no_peak_reason}
    possible = sum(job.device_seconds * (job.peak_tflops or 0) for job in counted)
    return {"tflops_per_device": rate, "peak_flops_share": tflops / possible}


def _wall_time(jobs: list[_JobTotals]) -> dict[str, object]:
    """A job's step was kept unless a later job began from before it."""
    productive, repeated = 0.0, 0
    resumed_at: int | None = None
    for job in reversed(jobs):
        if job.first_step is None:
            continue
        steps = zip(job.steps, job.step_seconds, strict=True)
        kept = [seconds for step, seconds in steps if resumed_at is None or step <= resumed_at]
        if resumed_at is not None and len(kept) < resumed_at - job.first_step:
            return {"productive_share_reason": "an earlier job did not report all of its steps"}
        productive += sum(kept)
        repeated += len(job.steps) - len(kept)
        resumed_at = job.first_step if resumed_at is None else min(resumed_at, job.first_step)
    wall = sum(job.last - job.started for job in jobs) / 1000
    seconds = {
        "productive_steps": productive,
        "repeated_steps": max(0, sum(sum(job.step_seconds) for job in jobs) - productive),
        "validation": sum(job.phases["validation"] for job in jobs),
        "saving": sum(job.phases["saving"] for job in jobs),
        "startup": sum(job.startup_seconds for job in jobs),
    }
    seconds["other"] = max(0, wall - sum(seconds.values()))
    return {
        "steps_repeated": repeated,
        "productive_share": _ratio(productive, sum(seconds.values())),
        "productive_share_reason": None if any(seconds.values()) else "no time has passed",
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
    }


def _ratio(amount: float, seconds: float) -> float | None:
    return amount / seconds if seconds > 0 else None
