"""The calls that xtrain makes to the API server, as plain dictionaries."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import kubernetes
import urllib3

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.retrying import CLUSTER, is_transient, wait_asked
from xtrain_dagster.runtime.k8s.job import Manifest


def kubeconfig() -> str | None:
    """Only one that is named. Whatever context is in ~/.kube could be any cluster."""
    return os.environ.get("KUBECONFIG") or None


class Api:
    patience_seconds = CLUSTER.at_least_seconds

    def __init__(self, namespace: str) -> None:
        configuration = kubernetes.client.Configuration()
        try:
            if named := kubeconfig():
                kubernetes.config.load_kube_config(named, client_configuration=configuration)
            else:
                kubernetes.config.load_incluster_config(configuration)
        except kubernetes.config.ConfigException as error:
            raise UsageError(
                f"XTRAIN_K8S_CARD is set, and Kubernetes is out of reach: {error} Run this in one "
                "of xtrain's pods, or unset the variable."
            ) from None
        configuration.retries = False  # urllib3 would add tries and waits of its own.
        client = kubernetes.client.ApiClient(configuration)
        self.namespace = namespace
        self.core = kubernetes.client.CoreV1Api(client)
        self.batch = kubernetes.client.BatchV1Api(client)

    def template(self, name: str) -> Manifest:
        return self._required(self.core.read_namespaced_pod_template, name)["template"]

    def pod(self, name: str) -> Manifest:
        return self._required(self.core.read_namespaced_pod, name)

    def create_job(self, job: Manifest) -> None:
        # An earlier try got through then, since no two Jobs share a name.
        self._call(self.batch.create_namespaced_job, unless="AlreadyExists", body=job)

    def job(self, name: str) -> Manifest | None:
        return self._call(self.batch.read_namespaced_job_status, unless="NotFound", name=name)

    def delete_job(self, name: str) -> None:
        delete = self.batch.delete_namespaced_job
        self._call(delete, unless="NotFound", name=name, propagation_policy="Background")

    def pods_of(self, job: str) -> list[Manifest]:
        return self._items(self.core.list_namespaced_pod, label_selector=f"job-name={job}")

    def events_of(self, name: str) -> list[Manifest]:
        selector = f"involvedObject.name={name}"
        return self._items(self.core.list_namespaced_event, field_selector=selector)

    def _required(self, read: Callable[..., Any], name: str) -> Manifest:
        if found := self._call(read, unless="NotFound", name=name):
            return found
        raise UsageError(f"The namespace {self.namespace} has no {name}. Apply the manifests.")

    def _items(self, method: Callable[..., Any], **selector: str) -> list[Manifest]:
        return (self._call(method, unless=None, **selector) or {})["items"]

    def _call(
        self, method: Callable[..., Any], *, unless: str | None, **arguments: Any
    ) -> Manifest | None:
        """None if the server answers with the reason `unless`."""
        backoff = replace(CLUSTER, at_least_seconds=self.patience_seconds, when=_is_worth_retrying)
        options = {"namespace": self.namespace, "_preload_content": False, "_request_timeout": 30}
        try:
            return backoff.call(lambda: json.loads(method(**arguments, **options).data))
        except (kubernetes.client.ApiException, urllib3.exceptions.HTTPError) as error:
            if unless and _status(error).get("reason") == unless:
                return None
            if _is_worth_retrying(error):
                failure = TransientError(f"Kubernetes does not answer: {_message(error)}")
                failure.retry_after = wait_asked(error)
                raise failure from None
            raise UsageError(f"Kubernetes refused: {_message(error)}") from None


def _is_worth_retrying(error: BaseException) -> bool:
    # A conflict is a race with another writer, as over the count that a quota keeps.
    return is_transient(error) or _status(error).get("reason") == "Conflict"


def _status(error: BaseException) -> dict[str, Any]:
    """The `Status` object that the API server answers a failure with. A proxy sends none."""
    try:
        status = json.loads(getattr(error, "body", ""))
    except (ValueError, TypeError):
        return {}
    return status if isinstance(status, dict) else {}


def _message(error: Exception) -> str:
    return str(_status(error).get("message") or getattr(error, "reason", None) or error)
