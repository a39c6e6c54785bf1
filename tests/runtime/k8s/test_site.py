import json
from dataclasses import replace

import pytest
import yaml

from tests.paths import ROOT
from tests.runtime.machines import write
from tests.stages.asking.test_memory import LLAMA_70B
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.worker_memory import worker_memory
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.stage import Job, Pins
from xtrain_dagster.pipeline.automation.stamp import settings_stamp
from xtrain_dagster.resources.site import gpu_resource
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.k8s.job import worker_job
from xtrain_dagster.runtime.k8s.settings import read_cluster
from xtrain_dagster.runtime.worker import Work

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


def test_a_recipe_that_names_a_card_stops_on_a_cluster_without_it(bench, monkeypatch):
    recipe = bench.invocation(ON_CARDS | {"hardware.gpus": 1}).recipe
    for card, message in (("none", "no GPU .* --overlay"), ("mi325x", "cluster has .* MI325X")):
        monkeypatch.setenv("XTRAIN_K8S_CARD", card)
        with pytest.raises(UsageError, match=message):
            gpu_resource().check(recipe, gpu_resource().device_for(recipe))


def test_a_workers_memory_is_its_jobs_and_not_the_runs_pods():
    assert (worker_memory(0), worker_memory(8)) == (16 * 2**30, 128 * 2**30)


@pytest.mark.parametrize(("stage", "is_long"), [("checkpoint", True), ("eval_report", False)])
def test_only_trainings_job_gets_the_time_to_save_a_large_state(
    bench, monkeypatch, tmp_path, stage, is_long
):
    write(tmp_path / "large/config.json", json.dumps(LLAMA_70B))
    changes = {"model.name": str(tmp_path / "large"), "train.method": {"kind": "full"}}
    job = Job(bench.invocation(changes), Pins(), Inputs({}), "key", tmp_path)
    template = list(yaml.safe_load_all((ROOT / "k8s/base/templates.yaml").read_text()))[1]
    owner = {"metadata": {"name": "p", "uid": "u"}, "spec": template["template"]["spec"]}
    work = Work(stage, "", job, {}, cards=8)
    made = worker_job(work, "run", tmp_path, read_cluster(), template["template"], owner)
    pod = made["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "8", "memory": "128Gi"}
    # 70.6 billion weights of 12 bytes, at 200 MB/s.
    assert pod["terminationGracePeriodSeconds"] == pytest.approx(4240 if is_long else 120, rel=0.01)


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
