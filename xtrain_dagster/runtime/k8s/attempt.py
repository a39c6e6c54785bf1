"""One Job, from its creation to its deletion."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from xtrain_dagster.base.errors import TransientError, XtrainError
from xtrain_dagster.runtime.k8s.api import Api
from xtrain_dagster.runtime.k8s.job import Manifest
from xtrain_dagster.runtime.k8s.status import JobProgress, latest_warning, status_of

POLL_SECONDS = 1.0
TIDYING_SECONDS = 20
START_MINUTES = 30
"""The least that a Job gets while nothing is in its way: a ROCm image is slow to pull."""


@dataclass
class JobAttempt:
    api: Api
    job: Manifest
    log: Callable[[str], None]
    wait_minutes: float
    read_messages: Callable[[], bool]
    """Reads what the pods have said. True once that is a result or an error."""

    @property
    def name(self) -> str:
        return self.job["metadata"]["name"]

    def run(self) -> JobProgress:
        try:
            self.api.create_job(self.job)
            self.log(f"Created the Job {self.name}.")
            return self._follow()
        except XtrainError:
            if not self.read_messages():
                raise
            return JobProgress("ended")  # The work is done, whatever has become of the API server.
        finally:
            self.api.patience_seconds = TIDYING_SECONDS
            try:
                self._remove()
            except XtrainError as error:
                self.log(f"The Job {self.name} may be left for Kubernetes to remove. {error}")

    def _follow(self) -> JobProgress:
        said, waiting_since = JobProgress("waiting"), time.monotonic()
        while True:
            # In this order, since one pod's error may only be caused by another's eviction.
            answered, status = self.read_messages(), self._look()
            if answered or status.phase not in ("waiting", "running"):
                return status
            if status.phase == "running":
                waiting_since = time.monotonic()
            if status != said and status.reason:
                said = status
                waits = status.phase == "waiting"
                self.log(f"Waiting. {said.reason}" if waits else f"Running on {said.reason}.")
            minutes = max(self.wait_minutes, 0 if status.reason else START_MINUTES)
            if status.phase == "waiting" and time.monotonic() > waiting_since + minutes * 60:
                raise TransientError(
                    f"The Job {self.name} did not start within {minutes:g} minutes "
                    f"(hardware.wait_minutes). {status.reason or 'Kubernetes gives no reason.'}"
                )
            time.sleep(POLL_SECONDS)

    def _look(self) -> JobProgress:
        # The Job last: its deletion, or its count of failures, explains a pod that has gone.
        pods = self.api.pods_of(self.name)
        job = self.api.job(self.name)
        if job and job["status"].get("failed"):  # Perhaps since the pods were listed.
            pods = self.api.pods_of(self.name)
        status = status_of(job, pods)
        if status != JobProgress("waiting"):
            return status
        names = [self.name, *(pod["metadata"]["name"] for pod in pods)]
        events = [event for name in names for event in self.api.events_of(name)]
        return JobProgress("waiting", latest_warning(events))

    def _remove(self) -> None:
        """Wait for the pods too: they may be saving the state that the next Job resumes from."""
        self.api.delete_job(self.name)
        grace = self.job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        deadline = time.monotonic() + grace + 10  # A dead node's pods never go.
        while self.api.pods_of(self.name) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 2)
