"""The API server's answers, as the `Status` objects that it sends."""

import json
from contextlib import contextmanager

import pytest
import yaml

from tests.stages.data.servers import serving
from xtrain_dagster.base.errors import TransientError, UsageError

JOB = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}}


def status(code, reason, message, **headers):
    body = {"kind": "Status", "status": "Failure", "code": code, "reason": reason}
    return code, json.dumps(body | {"message": message}).encode(), headers


CREATED = (201, json.dumps(JOB).encode(), {})
QUOTA = status(409, "Conflict", 'Operation cannot be fulfilled on resourcequotas "cards"')


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    from xtrain_dagster.runtime.k8s.api import Api

    @contextmanager
    def answering(*replies):
        left = [*replies]
        with serving(lambda _: left.pop(0)) as address:
            config = {
                "clusters": [{"name": "test", "cluster": {"server": address}}],
                "users": [{"name": "test", "user": {"token": "made-up"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
            (tmp_path / "config").write_text(yaml.safe_dump(config))
            monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
            yield Api("xtrain")
        assert left == []

    return answering


@pytest.mark.parametrize(
    ("replies", "pauses"),
    [
        ([QUOTA, QUOTA, CREATED], [1, 2]),
        ([status(409, "AlreadyExists", 'jobs.batch "train" already exists')], []),
        ([status(429, "TooManyRequests", "Too many requests", **{"Retry-After": 8}), CREATED], [8]),
    ],
)
def test_only_a_job_that_exists_counts_as_created(cluster, waits, replies, pauses):
    with cluster(*replies) as api:
        api.create_job(JOB)
    assert waits == pauses


def test_a_conflict_that_does_not_end_is_transient_and_a_refusal_is_not(cluster, waits):
    with cluster(status(403, "Forbidden", "exceeded quota: cards"), *[QUOTA] * 6) as api:
        with pytest.raises(UsageError, match="exceeded quota"):
            api.create_job(JOB)
        api.patience_seconds = 0
        with pytest.raises(TransientError, match="resourcequotas"):
            api.create_job(JOB)


def test_a_job_is_gone_only_if_the_api_server_says_so(cluster):
    with cluster(status(404, "NotFound", "not found"), (404, b"<p>No route", {})) as api:
        assert api.job("train") is None
        with pytest.raises(UsageError, match="Kubernetes refused"):
            api.job("train")
