"""Opens and closes one job's telemetry, and switches it off after a fault of its own."""

import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from xtrain_dagster.base.version import VERSION
from xtrain_dagster.recipe.telemetry import Exporter
from xtrain_dagster.telemetry.config import (
    OneLoggerConfig,
    TelemetryError,
    TrainingTelemetryConfig,
    labels,
)
from xtrain_dagster.telemetry.counters import Counters
from xtrain_dagster.telemetry.hardware import peak_resident_bytes
from xtrain_dagster.telemetry.journal import Line, read_journal
from xtrain_dagster.telemetry.outlets import Outlets
from xtrain_dagster.telemetry.redaction import describe
from xtrain_dagster.telemetry.summary import Summary
from xtrain_dagster.telemetry.totals import Totals
from xtrain_dagster.telemetry.trace import APPLICATION, Trace

P = ParamSpec("P")
J = TypeVar("J", bound="JobTelemetry")


def guarded(method: Callable[Concatenate[J, P], None]) -> Callable[Concatenate[J, P], None]:
    """Make a method safe from any thread, and subject to `error_handling_strategy`."""

    @functools.wraps(method)
    def call(self: J, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with self._lock:
            if self._fault or self._summary:
                return
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                if self._base.error_handling_strategy == "propagate_exceptions":
                    raise
                self._switch_off(error)

    return call


def _steady_clock() -> Callable[[], float]:
    """Seconds since the epoch that do not jump when the system's clock is set."""
    offset = time.time() - time.perf_counter()
    return lambda: time.perf_counter() + offset


class JobTelemetry:
    def __init__(
        self,
        config: OneLoggerConfig,
        path: Path,
        *,
        exporters: Sequence[Exporter] = (),
        flush_seconds: float = 30,
        log: Callable[[str], None] = lambda _: None,
        clock: Callable[[], float] | None = None,
        peak_memory: Callable[[], int] = peak_resident_bytes,
    ) -> None:
        self._base, self._log, self._peak_memory = config, log, peak_memory
        self._clock = clock or _steady_clock()
        self._lock = threading.RLock()
        self._notices: list[str] = []
        self._fault: str | None = None
        self._summary: Summary | None = None
        self._training: TrainingTelemetryConfig | None = None
        self._counters, self._totals = Counters(), Totals()
        self._outlets = Outlets(config, path, exporters, flush_seconds, self.notify)
        self._trace = Trace(self._clock, self._emit)
        self._open(path)

    @guarded
    def configure(self, config: TrainingTelemetryConfig) -> None:
        """Give the training settings, which are often known only once the model has loaded."""
        self._training = config
        self._trace.event(APPLICATION, "update_training_telemetry_config", config.reported())

    def notify(self, notice: str) -> None:
        self._notices.append(notice)
        self._log(notice)

    def close(self, error: BaseException | None = None) -> None:
        """After an error the job may be about to be killed, so the exporters are not awaited."""
        with self._lock:
            if self._summary:
                return
            try:
                self._end(error)
            finally:
                self._summary = self._figures()
                self._outlets.close(wait=error is None)

    def summary(self) -> Summary:
        with self._lock:
            figures = self._summary or self._figures()
            return figures.model_copy(update={"notices": tuple(self._notices)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    @property
    def _config(self) -> TrainingTelemetryConfig:
        if self._training is None:
            raise TelemetryError("Telemetry has no training settings yet. Call configure first.")
        return self._training

    @guarded
    def _open(self, path: Path) -> None:
        with suppress(OSError):  # the outlets have said that the file is out of reach
            for line in read_journal(path):
                self._totals.add(line)
        base = self._base
        self._trace.start(APPLICATION)
        attributes = {
            "application_name": base.application_name,
            "world_size": base.world_size,
            "rank": int(os.environ.get("RANK") or 0),
            "node_name": socket.gethostname(),
            "session_tag": base.session_tag,
            "is_baseline_run": base.is_baseline_run,
            "enable_for_current_rank": base.enable_for_current_rank,
            "summary_data_schema_version": base.summary_data_schema_version,
            "one_logger_training_telemetry_version": f"xtrain-{VERSION}",
            "custom_metadata": labels(base.custom_metadata),
        }
        self._trace.event(APPLICATION, "one_logger_initialization", attributes)
        if base.telemetry_config:
            self.configure(base.telemetry_config)

    @guarded
    def _end(self, error: BaseException | None) -> None:
        # Only the error's kind is kept: its message may quote a row or a credential.
        kind = None if error is None else type(error).__name__
        for name in reversed(list(self._trace.open)[1:]):
            self._trace.stop(name, kind)
        self._trace.event(APPLICATION, "memory", {"peak_memory_bytes": self._peak_memory()})
        figures = self._figures()
        seconds = {f"seconds/{name}": value for name, value in figures.seconds.items()}
        totals = figures.model_dump(exclude={"seconds", "notices"})
        self._trace.event(APPLICATION, "run_summary", totals | seconds)
        self._trace.stop(APPLICATION, kind)

    def _figures(self) -> Summary:
        figures = self._totals.summary(self._training.no_peak_reason if self._training else "")
        if not self._fault:
            return figures
        reason = "telemetry was switched off part of the way"
        return Summary(
            jobs=figures.jobs, peak_flops_share_reason=reason, productive_share_reason=reason
        )

    def _emit(self, line: Line, reported: bool) -> None:
        self._totals.add(line)
        if reported:
            self._outlets.write(line)

    def _switch_off(self, error: Exception) -> None:
        self._fault = describe(error)
        self.notify(f"Telemetry was switched off, and training went on. {self._fault}")
        with suppress(Exception):  # the trace itself may be what failed
            self._trace.event(APPLICATION, "telemetry_error", {"cause": self._fault})
            for name in reversed(list(self._trace.open)):
                self._trace.stop(name, "TelemetryError")
