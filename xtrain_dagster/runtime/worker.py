"""Inside a worker process: build one stage, and report through Dagster Pipes."""

import pickle
import time
import traceback
from contextlib import suppress
from pathlib import Path

from dagster_pipes import PipesContext, open_dagster_pipes

from xtrain_dagster.base.errors import as_expected, is_disk_full
from xtrain_dagster.runtime.leases import sharing_the_lease
from xtrain_dagster.runtime.metering import run_metered

PROGRESS_EVERY_SECONDS = 0.5


class PipesReporter:
    def __init__(self, pipes: PipesContext) -> None:
        self.pipes = pipes
        self.next_report = 0.0

    def log(self, message: str) -> None:
        self.pipes.report_custom_message({"log": message})

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        if done == total or time.monotonic() >= self.next_report:
            self.next_report = time.monotonic() + PROGRESS_EVERY_SECONDS
            self.pipes.report_custom_message({"progress": [done, total, note]})


def work(job_file: Path) -> None:
    with open_dagster_pipes() as pipes:
        build, job = pickle.loads(job_file.read_bytes())
        try:
            with sharing_the_lease():
                output = run_metered(build, job, PipesReporter(pipes))
        except Exception as error:
            with suppress(OSError):  # The log's disk may be the one that is full.
                traceback.print_exc()
            report_failure(pipes, error)
        else:
            pipes.report_custom_message({"output": output.model_dump_json()})


def report_failure(pipes: PipesContext, error: Exception) -> None:
    failure = as_expected(error)
    expected = failure is error or is_disk_full(error)
    report = [failure.exit_code, str(failure), expected, failure.transient, failure.retry_after]
    pipes.report_custom_message({"error": report})
