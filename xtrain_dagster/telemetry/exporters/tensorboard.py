"""Scalars to TensorBoard's event files. All jobs of a run share one folder, and so one curve."""

from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from xtrain_dagster.recipe.telemetry import TensorBoard
from xtrain_dagster.telemetry.exporters.sink import ExportSettings, scalars
from xtrain_dagster.telemetry.journal import Line


class TensorBoardSink:
    def __init__(self, exporter: TensorBoard, settings: ExportSettings) -> None:
        folder = exporter.log_dir.expanduser().resolve() / settings.session_name
        self._writer = EventFileWriter(str(folder))

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            when = line.timestamp_msec / 1000
            if (line.kind, line.name) == ("span_start", "training_loop"):
                # Has TensorBoard forget the steps that a killed job took after its last save.
                restart = SessionLog(status=SessionLog.START)
                event = Event(wall_time=when, step=line.step + 1, session_log=restart)
                self._writer.add_event(event)
            values = [Summary.Value(tag=k, simple_value=v) for k, v in scalars(line).items()]
            if values:
                event = Event(wall_time=when, step=line.step, summary=Summary(value=values))
                self._writer.add_event(event)
        self._writer.flush()

    def close(self, succeeded: bool) -> None:
        self._writer.close()
