"""The trainer's end of an exporter's process.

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
from xtrain_dagster.telemetry.exporters.settings import ExportSettings

# The libraries' reports to their own makers, which nobody asked for.
_NO_CALLS_HOME = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class ExporterProcess:
    def __init__(self, order: ExportSettings, journal: Path, offset: int) -> None:
        self.kind = order.exporter.kind
        self._complained = False
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        # It gets the open file, because the folder may be gone before it has read it all.
        with journal.open("rb", buffering=0) as lines:
            lines.seek(offset)
            module = "xtrain_dagster.telemetry.exporters.forward"
            self._process = subprocess.Popen(
                python_module(module, order.model_dump_json(), str(lines.fileno())),
                stdin=subprocess.PIPE,
                stdout=self._complaints,
                stderr=subprocess.DEVNULL,  # libraries print addresses and headers there
                pass_fds=[lines.fileno()],
                env=os.environ | _NO_CALLS_HOME,
                start_new_session=True,  # to outlive a killed trainer, and send its last lines
            )

    def complaint(self) -> str | None:
        """Its first failure, once."""
        if self._complained:
            return None
        code = self._process.poll()
        text, newline, _ = os.pread(self._complaints.fileno(), 4096, 0).partition(b"\n")
        self._complained = bool(newline or code)
        if newline:
            return text.decode(errors="replace")
        return f"Its process ended with code {code}." if code else None

    def ask_to_finish(self) -> None:
        end_input(self._process)

    def finish_by(self, deadline: float) -> bool:
        if ends_within(self._process, deadline - time.monotonic()):
            return True
        cause_known = os.fstat(self._complaints.fileno()).st_size > 0
        self._complained = self._complained or not cause_known
        signal_group(self._process.pid, signal.SIGKILL)
        ends_within(self._process, 1)
        return False

    def release(self) -> None:
        self._complaints.close()
