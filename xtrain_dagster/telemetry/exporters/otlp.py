"""Spans and gauges to an OpenTelemetry collector, over HTTP, each with its own time."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import export as metrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from xtrain_dagster.base.version import VERSION
from xtrain_dagster.recipe.telemetry import Otlp
from xtrain_dagster.telemetry.exporters.sink import ExportSettings, scalars
from xtrain_dagster.telemetry.journal import Attributes, Line
from xtrain_dagster.telemetry.requirements import otlp_address

_SCOPE = InstrumentationScope("xtrain", VERSION)
# Too many to hang on a span. They arrive as gauges.
_AT_EVERY_STEP = ("training_step", "training_log")


@dataclass(frozen=True)
class _OpenSpan:
    start: Line
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=1000))


class OtlpSink:
    def __init__(self, exporter: Otlp, settings: ExportSettings) -> None:
        self._spans = OTLPSpanExporter(otlp_address(exporter, "traces"))
        self._metrics = OTLPMetricExporter(otlp_address(exporter, "metrics"))
        self._resource = Resource.create(
            {
                "service.name": settings.application_name,
                "service.instance.id": settings.job,
                "xtrain.run_name": settings.run_name,
                "xtrain.session_tag": settings.session_tag,
            }
        )
        self._open: dict[str, _OpenSpan] = {}
        self._last_msec = 0

    def send(self, lines: Sequence[Line]) -> None:
        finished: list[ReadableSpan] = []
        for line in lines:
            self._last_msec = line.timestamp_msec
            if line.kind == "span_start":
                self._open[line.span] = _OpenSpan(line)
            elif line.kind == "span_stop":
                finished.append(self._finish(line.span, line.attributes))
            elif line.name not in _AT_EVERY_STEP:
                event = Event(line.name, line.attributes, line.timestamp_msec * 10**6)
                self._open[line.span].events.append(event)
        try:
            self._send_spans(finished)
        finally:
            self._send_gauges(lines)

    def close(self, succeeded: bool) -> None:
        self._send_spans([self._finish(span, {"error": "killed"}) for span in list(self._open)])

    def _finish(self, span: str, attributes: Attributes) -> ReadableSpan:
        opened = self._open.pop(span)
        start, error = opened.start, attributes.get("error")
        return ReadableSpan(
            start.name,
            context=_context(start.job, span),
            parent=_context(start.job, start.parent) if start.parent else None,
            resource=self._resource,
            attributes=start.attributes | attributes,
            events=list(opened.events),
            status=Status(StatusCode.ERROR, str(error)) if error else Status(),
            start_time=start.timestamp_msec * 10**6,
            end_time=self._last_msec * 10**6,
            instrumentation_scope=_SCOPE,
        )

    def _send_spans(self, spans: list[ReadableSpan]) -> None:
        if spans and self._spans.export(spans) is not SpanExportResult.SUCCESS:
            raise ConnectionError("the collector did not answer, or refused the spans.")

    def _send_gauges(self, lines: Sequence[Line]) -> None:
        points: defaultdict[str, list[metrics.NumberDataPoint]] = defaultdict(list)
        for line in lines:
            figures = scalars(line)
            if line.name == "training_step":
                figures["train/step"] = line.step
            nanoseconds = line.timestamp_msec * 10**6
            for name, value in figures.items():
                point = metrics.NumberDataPoint({}, nanoseconds, nanoseconds, float(value))
                points["xtrain." + name.replace("/", ".")].append(point)
        if not points:
            return
        gauges = [
            metrics.Metric(name, "", "", metrics.Gauge(each)) for name, each in points.items()
        ]
        scope = metrics.ScopeMetrics(_SCOPE, gauges, "")
        data = metrics.MetricsData([metrics.ResourceMetrics(self._resource, [scope], "")])
        if self._metrics.export(data) is not metrics.MetricExportResult.SUCCESS:
            raise ConnectionError("the collector did not answer, or refused the metrics.")


def _context(job: str, span: str) -> SpanContext:
    return SpanContext(int(job, 16), int(span, 16), False, TraceFlags(TraceFlags.SAMPLED))
