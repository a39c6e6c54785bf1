from dataclasses import replace

import pytest

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.automation.stamp import settings_stamp
from xtrain_dagster.resources.site import gpu_resource
from xtrain_dagster.runtime import detection

ON_CARDS = {"hardware.name": "mi300x", "train.backend": "trl_local"}


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    settings = {"CARD": "mi300x", "CARDS": "8", "MEMORY_GIB": "16", "NAMESPACE": "n", "POD": "p"}
    for name, value in settings.items():
        monkeypatch.setenv(f"XTRAIN_K8S_{name}", value)
    monkeypatch.setenv("XTRAIN_CORES", "6")


def test_a_pod_with_no_card_plans_for_those_of_the_workers_nodes(bench, monkeypatch):
    recipe = bench.invocation(ON_CARDS | {"hardware.gpus": "auto", "hardware.nodes": 2}).recipe
    device = gpu_resource().device_for(recipe)
    assert (device.arch, device.memory_bytes, device.count) == ("gfx942", 192 * 2**30, 8)
    gpu_resource().check(recipe, device)

    monkeypatch.setenv("XTRAIN_K8S_CARDS", "1")
    with pytest.raises(UsageError, match="trains on 8 cards"):
        gpu_resource().check(bench.invocation(ON_CARDS | {"hardware.gpus": 8}).recipe, device)
    monkeypatch.setenv("XTRAIN_K8S_CARDS", "eight")
    with pytest.raises(UsageError, match="XTRAIN_K8S_CARDS: Input should be a valid integer"):
        gpu_resource().cards()


def test_pods_on_different_nodes_agree_that_nothing_has_changed(bench, monkeypatch):
    """Or else the sensor would start a recipe that has failed again and again."""
    invocation = bench.invocation({"autotune.enabled": True, "train.cpu_throttle.percent": 50})

    def stamp(processor, cores):
        node = Device(kind="cpu", name=processor, memory_bytes=cores << 32)
        monkeypatch.setattr(detection, "cpu", lambda: node)
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cores)), raising=False)
        return settings_stamp(
            replace(invocation, device=gpu_resource().device_for(invocation.recipe))
        )

    before = stamp("EPYC", 128)
    assert stamp("Xeon", 1) == before
    monkeypatch.setenv("XTRAIN_CORES", "12")
    assert stamp("EPYC", 128) != before
