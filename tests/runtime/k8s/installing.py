"""Installing xtrain in a namespace of the test's cluster, as its manual says to."""

from tests.waiting import wait_for
from xtrain_dagster.cli.main import app

IMAGE = "example.com:5000/team/xtrain:1.0"
SERVERS = {"xtrain-code", "xtrain-daemon", "xtrain-webserver", "xtrain-api", "xtrain-postgres"}


def render(out, *arguments):
    app(["k8s", "--image", IMAGE, "--out", str(out), *map(str, arguments)], standalone_mode=False)
    return out


def install(plane, folder, namespace, storage_class=""):
    """Apply a kustomization, and wait until its servers' pods are bound to nodes."""
    for mode, kind in (("ReadWriteMany", storage_class), ("ReadWriteOnce", "")):
        spec = {"capacity": {"storage": "4Ti"}, "accessModes": [mode], "storageClassName": kind}
        spec["hostPath"] = {"path": "/unused"}
        volume = {"metadata": {"generateName": "volume-"}, "spec": spec}
        plane.call("POST", "/api/v1/persistentvolumes", volume)
    applied = plane.kubectl("apply", "--validate=strict", "-k", folder)
    assert not applied.stderr, "the API server warns of a pod that is not `restricted`"
    enforced = "pod-security.kubernetes.io/enforce=restricted"
    plane.kubectl("label", "--overwrite", "namespace", namespace, enforced)

    def bound():
        pods = plane.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        labels = [pod["metadata"]["labels"] for pod in pods if pod["spec"].get("nodeName")]
        return {each["app.kubernetes.io/name"] for each in labels}

    wait_for(lambda: bound() >= SERVERS)


def jobs(plane, namespace, name="xtrain-worker"):
    path = f"/apis/batch/v1/namespaces/{namespace}/jobs"
    found = plane.call("GET", path)["items"]
    return [job for job in found if name in job["spec"]["template"]["metadata"]["labels"].values()]


def evict(plane, pod):
    """As draining a node does."""
    name, namespace = (pod["metadata"][key] for key in ("name", "namespace"))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    plane.call("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
