"""The two resources in which a cluster differs from a single machine."""

from xtrain_dagster.base.requirements import require_extra
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.k8s.gpu import ClusterGpu
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.runtime.k8s.settings import on_cluster


def gpu_resource() -> RocmGpu:
    return ClusterGpu() if on_cluster() else RocmGpu()


def launcher_resource() -> WorkerLauncher:
    if not on_cluster():
        return WorkerLauncher()
    require_extra("kubernetes", "k8s", "XTRAIN_K8S_CARD")
    from xtrain_dagster.resources.k8s.launcher import KubernetesLauncher

    return KubernetesLauncher()
