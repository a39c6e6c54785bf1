"""One job's spans and events as journal lines, with ids in OpenTelemetry's form."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xtrain_dagster.telemetry.config import TelemetryError
from xtrain_dagster.telemetry.journal import Line, LineKind, plain

APPLICATION = "application"

Values = Mapping[str, object]


@dataclass(frozen=True)
class _Span:
    id: str
    parent: str | None
    started: float
    reported: bool


class Trace:
    """Spans go by name. `emit` gets each line, and whether its switch lets it be reported."""

    def __init__(self, clock: Callable[[], float], emit: Callable[[Line, bool], None]) -> None:
        self._clock, self._emit = clock, emit
        # No id comes from `random`, whose state training seeds, saves and restores.
        self._job = secrets.token_hex(16)
        self.open: dict[str, _Span] = {}
        """Outermost first."""
        self.step = 0

    def start(self, name: str, attributes: Values | None = None, reported: bool = True) -> None:
        if name in self.open:
            raise TelemetryError(f"Telemetry's span {name} was started twice.")
        parent = next((each.id for each in reversed(self.open.values()) if each.reported), None)
        span = self.open[name] = _Span(secrets.token_hex(8), parent, self._clock(), reported)
        self._emit(self._line("span_start", name, span, span.started, attributes or {}), reported)

    def elapsed(self, name: str) -> float:
        return self._clock() - self._get(name).started

    def stop(self, name: str, error: str | None = None) -> None:
        span, now = self._get(name), self._clock()
        del self.open[name]
        attributes = {"duration_msec": round((now - span.started) * 1000), "error": error}
        self._emit(self._line("span_stop", name, span, now, attributes), span.reported)

    def event(self, inside: str, name: str, attributes: Values, reported: bool = True) -> None:
        span = self._get(inside)
        line = self._line("event", name, span, self._clock(), attributes)
        self._emit(line, reported and span.reported)

    def _get(self, name: str) -> _Span:
        if name not in self.open:
            raise TelemetryError(f"Telemetry's span {name} has not been started.")
        return self.open[name]

    def _line(self, kind: LineKind, name: str, span: _Span, now: float, values: Values) -> Line:
        return Line(
            kind=kind,
            name=name,
            timestamp_msec=round(now * 1000),
            step=self.step,
            attributes=plain(values),
            job=self._job,
            span=span.id,
            parent=None if kind == "event" else span.parent,
        )
