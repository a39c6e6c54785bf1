"""Starts, watches and ends an exporter's process.

A thread would not do: a hung one cannot be stopped, and these libraries draw from `random`,
take over signals and the console, and compete for the interpreter's lock.
"""

import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from xtrain_dagster.base.processes import end_input, ends_within, python_module, signal_group
from xtrain_dagster.telemetry.exporters.sink import ExportSettings

# The libraries' reports to their own makers, which nobody asked for.
_NO_USAGE_REPORTS = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class ExporterProcess:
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
