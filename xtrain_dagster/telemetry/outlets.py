"""Writes a job's lines to the journal, and runs the exporters. Faults become notices."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xtrain_dagster.base.processes import end_input, ends_within, python_module, signal_group
from xtrain_dagster.recipe.telemetry import Exporter
from xtrain_dagster.telemetry.config import OneLoggerConfig
from xtrain_dagster.telemetry.exporters.sink import ExportSettings
from xtrain_dagster.telemetry.journal import Journal, Line

# The libraries' reports to their own makers, which nobody asked for.
_NO_USAGE_REPORTS = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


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


class ExporterProcess:
    """A thread would not do: a hung one cannot be stopped, and these libraries draw from `random`,
    take over signals and the console, and compete for the interpreter's lock."""

    def __init__(self, settings: ExportSettings, journal: Path, offset: int) -> None:
        self.kind = settings.exporter.kind
        self._reported = False
        self._failures = tempfile.TemporaryFile()  # noqa: SIM115
        # It gets the open file, because the folder may be gone before it has read it all.
        with journal.open("rb", buffering=0) as lines:
            lines.seek(offset)
            module = "xtrain_dagster.telemetry.exporters.forward"
            self._process = subprocess.Popen(
                python_module(module, settings.model_dump_json(), str(lines.fileno())),
                stdin=subprocess.PIPE,
                stdout=self._failures,
                stderr=subprocess.DEVNULL,  # libraries print addresses and headers there
                pass_fds=[lines.fileno()],
                env=os.environ | _NO_USAGE_REPORTS,
                start_new_session=True,  # to outlive a killed trainer, and send its last lines
            )

    def new_failure(self) -> str | None:
        """Its first failure, once."""
        if self._reported:
            return None
        code = self._process.poll()
        text, newline, _ = os.pread(self._failures.fileno(), 4096, 0).partition(b"\n")
        self._reported = bool(newline or code)
        if newline:
            return text.decode(errors="replace")
        return f"Its process ended with code {code}." if code else None

    def ask_to_finish(self) -> None:
        end_input(self._process)

    def finish_by(self, deadline: float) -> bool:
        if ends_within(self._process, deadline - time.monotonic()):
            return True
        if not os.fstat(self._failures.fileno()).st_size:
            self._reported = True  # The kill below is no failure of its own.
        signal_group(self._process.pid, signal.SIGKILL)
        ends_within(self._process, 1)
        return False

    def release(self) -> None:
        self._failures.close()
