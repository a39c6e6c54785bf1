"""The run launcher that k8s/base/dagster.yaml names."""

from typing import Any

import dagster as dg
from dagster_k8s import K8sRunLauncher

from xtrain_dagster.resources.dagster_private import WORKER_IS_RUNNING
from xtrain_dagster.resources.run_history import has_own_pod
from xtrain_dagster.runtime.k8s.api import Api, kubeconfig
from xtrain_dagster.runtime.k8s.job import own_container


class RunLauncher(K8sRunLauncher):
    """Takes the run's pod from the PodTemplate `xtrain-run`, where kustomize can reach it."""

    def __init__(self, **config: Any) -> None:
        if named := kubeconfig():
            config |= {"load_incluster_config": False, "kubeconfig_file": named}
        super().__init__(**config)
        self._cluster = Api(self.job_namespace)

    @property
    def run_k8s_config(self) -> dict[str, Any]:
        pod = self._cluster.template("xtrain-run")
        container, metadata = own_container(pod), pod["metadata"]
        pod["spec"]["containers"].remove(container)
        return {
            "container_config": container,
            "pod_spec_config": pod["spec"],
            "pod_template_spec_metadata": {
                key: metadata.get(key, {}) for key in ("labels", "annotations")
            },
        }

    def check_run_worker_health(self, run: dg.DagsterRun) -> Any:
        """`xtrain run` has no Job, which Dagster would take for its death. Its lock tells."""
        if not has_own_pod(run):
            return WORKER_IS_RUNNING
        return super().check_run_worker_health(run)
