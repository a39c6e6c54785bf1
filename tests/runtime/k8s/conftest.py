import os
import shutil

import pytest

from tests.runtime.k8s.control_plane import PROGRAMS, control_plane


@pytest.fixture(autouse=True)
def _no_other_cluster(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """A node with no card, and two tainted ones with eight each."""
    if missing := [name for name in (*PROGRAMS, "postgres") if not shutil.which(name)]:
        pytest.fail(f"Not on PATH: {', '.join(missing)}. docs/kubernetes.md names the packages.")
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.add_node("plain")
        plane.add_node("gpu-a", cards=8)
        plane.add_node("gpu-b", cards=8)
        yield plane
