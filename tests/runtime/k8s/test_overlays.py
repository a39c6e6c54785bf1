"""The manifests against the real API server."""

import base64
import json
import os

import pytest

from tests.runtime.k8s.installing import IMAGE, install, render
from xtrain_dagster.apps.kubernetes.render import MANIFESTS

pytestmark = pytest.mark.k8s


def read(plane, namespace, *what):
    return json.loads(plane.kubectl("-n", namespace, "get", *what, "-o", "json").stdout)


@pytest.mark.parametrize(("overlay", "cards"), [("cpu", "0"), ("mi300x", "1"), ("mi300x-8", "8")])
def test_every_overlay_applies_as_it_is_shipped(plane, tmp_path, overlay, cards):
    shipped = os.path.relpath(MANIFESTS / "overlays" / overlay, tmp_path)
    (tmp_path / "kustomization.yaml").write_text(f"namespace: {overlay}\nresources: ['{shipped}']")
    install(plane, tmp_path, overlay)
    worker = read(plane, overlay, "podtemplate/xtrain-worker")["template"]["spec"]
    settings = worker["containers"][0]["envFrom"][-1]["configMapRef"]["name"]
    assert read(plane, overlay, "configmap", settings)["data"]["XTRAIN_K8S_CARDS"] == cards
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in worker["volumes"]


def test_every_option_reaches_the_cluster_and_an_update_applies(plane, bench, tmp_path):
    recipe = bench.recipe(name="qwen3-1.5b")
    recipe.write_bytes(recipe.read_text().encode("utf-16"))
    plane.kubectl("create", "namespace", "123")
    options = ["--namespace=123", "--existing-namespace", "--overlay=mi300x", "--gpu-group=993"]
    options += ["--storage-class=nfs", "--pull-secret=true", "--queue=q", "--url=https://ui.test"]
    out = render(tmp_path / "k8s", *options)
    install(plane, out, "123", storage_class="nfs")

    assert "pod-security.kubernetes.io/warn" not in str(read(plane, "123", "namespace/123"))
    everything = read(plane, "123", "deployments,podtemplates")["items"]
    pods = [each.get("spec", each)["template"]["spec"] for each in everything]
    assert [pod["containers"][0]["image"] for pod in pods] == [IMAGE] * 6
    assert pods[-1]["securityContext"]["supplementalGroups"] == [44, 993]
    assert read(plane, "123", "sa/xtrain-worker")["imagePullSecrets"] == [{"name": "true"}]
    maps = {m["metadata"]["name"][:-11]: m for m in read(plane, "123", "configmaps")["items"]}
    assert maps["xtrain-settings"]["data"]["XTRAIN_K8S_QUEUE"] == "q"
    assert maps["xtrain-settings"]["data"]["XTRAIN_URL"] == "https://ui.test"
    stored = maps["xtrain-recipes"]["binaryData"]["qwen3_1_5b.yaml"]
    assert base64.b64decode(stored) == recipe.read_bytes()

    bench.recipe({"train.schedule.epochs": 5}, name="qwen3-1.5b")
    applied = plane.kubectl("apply", "-k", render(out, *options)).stdout
    assert "deployment.apps/xtrain-code configured" in applied

    (out / "secrets/postgres.env").unlink()
    refused = plane.kubectl("apply", "-k", render(out, *options), check=False)
    assert "immutable" in refused.stderr, "a new password would lock Dagster out"


def test_the_accounts_can_do_little_else_than_run_jobs(plane):
    install(plane, MANIFESTS / "overlays/cpu", "xtrain")

    def can(account, action, namespace="xtrain"):
        who = f"--as=system:serviceaccount:xtrain:{account}"
        asked = plane.kubectl("auth", "can-i", who, "-n", namespace, *action.split(), check=False)
        return asked.stdout.strip() == "yes"

    assert can("xtrain", "create jobs")
    assert not can("xtrain", "create jobs", namespace="default")
    assert not can("xtrain-worker", "create jobs")
    for action in ("get secrets", "create pods --subresource=exec", "patch deployments"):
        assert not can("xtrain", action)
