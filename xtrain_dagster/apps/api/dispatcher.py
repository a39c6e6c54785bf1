"""The API's second process, which does all that talks to Dagster.

Creating a run takes a good part of a second, and a request does not wait for it. This process
hands each accepted job to Dagster's queue, which alone decides what runs when.
"""

import shutil
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from filelock import FileLock

from xtrain_dagster.apps.api import logs
from xtrain_dagster.apps.api.advance import JobAdvancer
from xtrain_dagster.apps.api.jobs import ApiJob, JobFolder, Jobs
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.sources import download
from xtrain_dagster.base.errors import XtrainError, as_expected
from xtrain_dagster.base.interrupts import quiet_about_interrupts
from xtrain_dagster.base.retrying import TRANSFER
from xtrain_dagster.launching.daemon import QueueDaemon
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.queue import Queue

TURN_SECONDS = 0.3
NEW_JOBS_IN_A_TURN = 2
"""So that a flood of submissions does not hold up a cancellation, or a running job's log."""
MOST_DOWNLOADS = 4
AFTER_A_FAULT_SECONDS = 10
STALE_DRAFT_SECONDS = 3600


class Fetch(threading.Thread):
    """Downloads a job's data."""

    def __init__(self, folder: JobFolder, job: ApiJob, settings: ApiSettings) -> None:
        super().__init__(daemon=True)
        self.folder, self.job, self.settings = folder, job, settings
        self.error: XtrainError | None = None
        self.stop = threading.Event()

    def run(self) -> None:
        try:
            for each in self.job.downloads:
                if not (target := self.folder.path / each.name).exists():
                    logs.say(self.folder.path, f"Downloading {each.field}.")
                    arguments = each.url, target, each.field, self.settings, self.stop
                    TRANSFER.call(partial(download, *arguments))
        except Exception as error:
            self.error = as_expected(error)


@dataclass
class Dispatcher:
    settings: ApiSettings
    queue: Queue
    _fetches: dict[tuple[str, datetime], Fetch] = field(default_factory=dict)
    _retry_at: dict[str, float] = field(default_factory=dict)

    def turn(self) -> None:
        due, new = self._due(), 0
        wanted = {(a.folder.name, a.job.scheduled_at) for a in due if not a.is_cancelled()}
        for key in self._fetches.keys() - wanted:
            self._fetches.pop(key).stop.set()
        for advancer in due:
            try:
                if advancer.folder.state().run_id is None and not advancer.is_cancelled():
                    if new == NEW_JOBS_IN_A_TURN or not self._has_its_data(advancer):
                        continue
                    new += 1
                advancer.advance()
            except XtrainError as error:
                advancer.end("failed", str(error))
            except Exception:  # A full disk or a busy database. The job is not at fault.
                self._retry_later(advancer.folder)

    def _due(self) -> list[JobAdvancer]:
        """The open jobs, oldest first, but for those that only wait in Dagster's queue."""
        home, folders = self.settings.home, Jobs(self.settings.home).open()
        queued = self.queue.queued() if folders else set()
        due = []
        for folder in folders:
            if time.monotonic() < self._retry_at.get(folder.name, 0):
                continue
            try:
                if folder.state().run_id not in queued or folder.cancel_note.exists():
                    due.append(JobAdvancer(folder, folder.job(), self.queue, home))
            except (OSError, ValueError, XtrainError):  # One damaged job must not stop the rest.
                self._retry_later(folder)
        return sorted(due, key=lambda advancer: advancer.job.scheduled_at)

    def _has_its_data(self, advancer: JobAdvancer) -> bool:
        folder, job = advancer.folder, advancer.job
        key = folder.name, job.scheduled_at
        if all((folder.path / each.name).exists() for each in job.downloads):
            self._fetches.pop(key, None)
            return True
        if (fetch := self._fetches.get(key)) is None:
            if sum(each.is_alive() for each in self._fetches.values()) < MOST_DOWNLOADS:
                fetch = self._fetches[key] = Fetch(folder, job, self.settings)
                fetch.start()
        elif fetch.error:
            del self._fetches[key]
            raise fetch.error
        return False

    def _retry_later(self, folder: JobFolder) -> None:
        print(f"Cannot move {folder.path} on. Trying again shortly.", file=sys.stderr)
        traceback.print_exc()
        self._retry_at[folder.name] = time.monotonic() + AFTER_A_FAULT_SECONDS


def work(settings: ApiSettings, *, with_daemon: bool) -> None:
    home = settings.home
    # A second server on the same home takes requests, and its dispatcher waits here.
    with (
        FileLock(home.locks / "dispatcher.lock", poll_interval=0.5),
        open_instance(home) as instance,
        QueueDaemon(instance, home) as daemon,
    ):
        dispatcher = Dispatcher(settings, Queue(instance, home))
        for draft in Jobs(home).root.glob("drafts/*"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > STALE_DRAFT_SECONDS:
                    shutil.rmtree(draft)
        while True:
            try:
                dispatcher.turn()
                if with_daemon:
                    daemon.check()
            except Exception:  # The database may come back.
                traceback.print_exc()
                time.sleep(AFTER_A_FAULT_SECONDS)
            time.sleep(TURN_SECONDS)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="dagster")  # Its notes on its own preview features.
    quiet_about_interrupts()
    with suppress(KeyboardInterrupt):
        work(ApiSettings.model_validate_json(sys.argv[1]), with_daemon="--daemon" in sys.argv[2:])
