"""One Job, from its creation to its deletion, and what its pods' state means for the stage."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from xtrain_dagster.base.errors import TransientError, XtrainError
from xtrain_dagster.runtime.k8s.api import Api
from xtrain_dagster.runtime.k8s.job import Manifest

POLL_SECONDS = 1.0
TIDYING_SECONDS = 20
START_MINUTES = 30
"""The least that a Job gets while nothing is in its way: a ROCm image is slow to pull."""
STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class JobProgress:
    phase: Literal["waiting", "running", "ended", "lost", "deleted"]
    """`lost`: the cluster took a pod away, through no fault of the work."""
    reason: str = ""
    exit_code: int | None = None
    """Of a pod that ended by itself."""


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


def status_of(job: Manifest | None, pods: list[Manifest]) -> JobProgress:
    """When one pod fails Kubernetes deletes the others, so the first cause has to be told apart."""
    if job is None or "deletionTimestamp" in job["metadata"]:
        return JobProgress("deleted")
    for pod in pods:
        if disruption := _condition(pod, "DisruptionTarget", "True"):
            return JobProgress("lost", f"{_name(pod)} was taken away. {_words(disruption)}")
    staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    for pod in staying:
        if pod["status"].get("phase") == "Failed":
            return _failure(pod)
    if len(staying) < len(pods) or job["status"].get("failed"):
        return JobProgress("lost", "One of its pods was deleted.")
    if job["spec"].get("suspend"):
        return JobProgress("waiting", "The Job is suspended until its queue admits it.")
    if _condition(job, "Complete", "True"):
        return JobProgress("ended", exit_code=0)
    pending = [pod for pod in pods if pod["status"].get("phase") == "Pending"]
    if pending or len(pods) < job["spec"].get("completions", 1):
        return JobProgress("waiting", next(filter(None, map(_obstacle, pending)), ""))
    return JobProgress("running", ", ".join(sorted({pod["spec"]["nodeName"] for pod in pods})))


def latest_warning(events: list[Manifest]) -> str:
    """A quota, an admission policy or a volume that does not mount shows in no status."""
    warnings = [event for event in events if event.get("type") == "Warning"]
    warnings.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return _words(warnings[-1]) if warnings else ""


def _failure(pod: Manifest) -> JobProgress:
    ends = [state["terminated"] for state in _states(pod) if "terminated" in state]
    if any(end.get("reason") == "OOMKilled" for end in ends):
        return JobProgress("ended", f"{_name(pod)} ran out of memory. Raise XTRAIN_K8S_MEMORY_GIB.")
    if pod["status"].get("reason") or not ends:  # The node refused it, or evicted it for a limit.
        return JobProgress("ended", f"{_name(pod)} was ended by its node. {_words(pod['status'])}")
    failed = next((end for end in ends if end["exitCode"]), ends[0])
    if failed.get("reason") in ("StartError", "ContainerCannotRun"):
        return JobProgress("ended", f"{_name(pod)} could not start. {_words(failed)}")
    return JobProgress("ended", exit_code=failed["exitCode"])


def _obstacle(pod: Manifest) -> str:
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return _words(unscheduled)
    waits = [state["waiting"] for state in _states(pod) if "waiting" in state]
    return next((_words(wait) for wait in waits if wait.get("reason") not in STARTING), "")


def _states(pod: Manifest) -> list[Manifest]:
    kinds = ("containerStatuses", "initContainerStatuses")
    return [each.get("state", {}) for kind in kinds for each in pod["status"].get(kind, [])]


def _condition(subject: Manifest, kind: str, status: str) -> Manifest | None:
    conditions = subject["status"].get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def _name(pod: Manifest) -> str:
    return f"The pod {pod['metadata']['name']}"


def _words(fact: Manifest) -> str:
    words = ": ".join(filter(None, [fact.get("reason"), fact.get("message")])).strip()
    return f"{words.rstrip('.')}." if words else ""
