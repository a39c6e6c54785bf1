"""States that take a real kubelet to bring about, written as it reports them."""

import pytest

from xtrain_dagster.runtime.k8s.job import image_digest
from xtrain_dagster.runtime.k8s.status import JobProgress, status_of

JOB = {"metadata": {}, "spec": {"completions": 1}, "status": {}}
FAILED_JOB = JOB | {"status": {"failed": 1}}


def pod(phase, state=None, deleted=False, **status):
    metadata = {"name": "p"} | ({"deletionTimestamp": "now"} if deleted else {})
    containers = [{"name": "xtrain", "state": state}] if state else []
    status |= {"phase": phase, "containerStatuses": containers}
    return {"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}


SHUTDOWN = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}


@pytest.mark.parametrize(
    ("job", "pods", "expected"),
    [
        (
            JOB,
            [pod("Pending", {"waiting": {"reason": "ContainerCreating"}})],
            JobProgress("waiting"),
        ),
        (
            JOB,
            [pod("Pending", {"waiting": {"reason": "ErrImagePull", "message": "not found"}})],
            JobProgress("waiting", "ErrImagePull: not found."),
        ),
        (
            FAILED_JOB,
            [pod("Failed", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}})],
            JobProgress("ended", "The pod p ran out of memory. Raise XTRAIN_K8S_MEMORY_GIB."),
        ),
        (
            FAILED_JOB,
            [pod("Failed", reason="UnexpectedAdmissionError")],
            JobProgress("ended", "The pod p was ended by its node. UnexpectedAdmissionError."),
        ),
        (
            FAILED_JOB,
            [pod("Failed", {"terminated": {"exitCode": 128, "reason": "StartError"}})],
            JobProgress("ended", "The pod p could not start. StartError."),
        ),
        (
            FAILED_JOB,
            [pod("Failed", {"terminated": {"exitCode": 1}}), pod("Failed", conditions=[SHUTDOWN])],
            JobProgress("lost", "The pod p was taken away. TerminationByKubelet."),
        ),
        (
            FAILED_JOB,
            [pod("Running", deleted=True), pod("Failed", {"terminated": {"exitCode": 3}})],
            JobProgress("ended", exit_code=3),
        ),
        (FAILED_JOB, [], JobProgress("lost", "One of its pods was deleted.")),
    ],
)
def test_the_first_cause_is_found(job, pods, expected):
    assert status_of(job, pods) == expected


@pytest.mark.parametrize(
    ("image_id", "digest"),
    [
        (f"docker-pullable://example.com/x@sha256:{'a' * 64}", f"sha256:{'a' * 64}"),
        (f"sha256:{'a' * 64}", None),  # Of an image's configuration, which no registry knows.
    ],
)
def test_only_a_registrys_digest_is_recorded(image_id, digest):
    spec = {"containers": [{"name": "proxy", "image": "y"}, {"name": "xtrain", "image": "x:1"}]}
    status = {"containerStatuses": [{"name": "xtrain", "imageID": image_id}]}
    assert image_digest({"spec": spec, "status": status}) == digest
