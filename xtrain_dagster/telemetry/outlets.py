"""Writes a job's lines to the journal, and runs the exporters. Faults become notices."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xtrain_dagster.recipe.telemetry import Exporter
from xtrain_dagster.telemetry.config import OneLoggerConfig
from xtrain_dagster.telemetry.exporters.process import ExporterProcess
from xtrain_dagster.telemetry.exporters.sink import ExportSettings
from xtrain_dagster.telemetry.journal import Journal, Line


class Outlets:
    def __init__(
        self,
        config: OneLoggerConfig,
        path: Path,
        exporters: Sequence[Exporter],
        flush_seconds: float,
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._path, self._notify = config, path, notify
        self._waiting, self._flush_seconds = list(exporters), flush_seconds
        self._running: list[ExporterProcess] = []
        self._journal: Journal | None = None
        try:
            self._journal = Journal(path)
        except OSError as error:
            self._lose_journal(error)
        if not config.enable_for_current_rank:
            self._close_journal()
            if exporters:
                notify("No telemetry exporter ran, because enable_for_current_rank is false.")

    def write(self, line: Line) -> None:
        if (journal := self._journal) is None:
            return
        try:
            journal.write(line)
        except OSError as error:
            self._lose_journal(error)
            return
        while self._waiting:
            self._start(self._waiting.pop(0), journal, line.job)
        self._report_failures()

    def close(self, wait: bool) -> None:
        """Without `wait`, the exporters finish on their own, within the same time."""
        self._close_journal()
        for process in self._running:
            process.ask_to_finish()
        deadline = time.monotonic() + self._flush_seconds
        for process in self._running:
            if wait and not process.finish_by(deadline):
                self._notify(
                    f"The {process.kind} exporter was stopped {self._flush_seconds:g} s after "
                    "training, and may lack data. Check that its server answers, or raise "
                    "telemetry.flush_seconds. The JSONL file is complete."
                )
        self._report_failures()
        for process in self._running:
            process.release()

    def _start(self, exporter: Exporter, journal: Journal, job: str) -> None:
        settings = ExportSettings(
            exporter=exporter,
            job=job,
            application_name=self._config.application_name,
            run_name=self._config.run_name or self._config.application_name,
            session_tag=self._config.session_tag,
            flush_seconds=self._flush_seconds,
        )
        try:
            self._running.append(ExporterProcess(settings, self._path, journal.start))
        except OSError as error:
            self._notify(f"The {exporter.kind} exporter could not start: {error.strerror}.")

    def _report_failures(self) -> None:
        for process in self._running:
            if failure := process.new_failure():
                self._notify(
                    f"The {process.kind} exporter failed and may lack data; "
                    f"the JSONL file is complete. {failure}"
                )

    def _lose_journal(self, error: OSError) -> None:
        self._close_journal()
        self._notify(f"Telemetry cannot be written to {self._path.name}: {error.strerror}.")

    def _close_journal(self) -> None:
        if self._journal:
            self._journal.close()
        self._journal = None
