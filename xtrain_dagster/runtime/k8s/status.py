"""What the state of a Job and its pods means for the stage."""

from dataclasses import dataclass
from typing import Literal

from xtrain_dagster.runtime.k8s.job import Manifest

STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class JobProgress:
    phase: Literal["waiting", "running", "ended", "lost", "deleted"]
    """`lost`: the cluster took a pod away, through no fault of the work."""
    reason: str = ""
    exit_code: int | None = None
    """Of a pod that ended by itself."""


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
