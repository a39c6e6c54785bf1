"""The worker launcher against the real control plane, with the rights of the shipped account."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import dagster as dg
import pytest
import yaml

from tests.bench import Transcript
from tests.runtime.k8s.installing import IMAGE, install, jobs, render
from tests.runtime.k8s.kubelet import Kubelet
from tests.waiting import wait_for
from xtrain_dagster.base.errors import StageError, TransientError, UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.stage import Job, Pins
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.resources.site import gpu_resource, launcher_resource
from xtrain_dagster.runtime.k8s.api import Api
from xtrain_dagster.runtime.worker import Work

pytestmark = pytest.mark.k8s
SPACE = "jobs"


@pytest.fixture(scope="module")
def installed(plane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XTRAIN_RECIPES", str(folder / "none"))
        render(folder / "k8s", "--namespace", SPACE, "--overlay", "mi300x-8")
    (folder / "k8s/secrets/credentials.env").write_text("HF_TOKEN=from the Secret\n")
    install(plane, folder / "k8s", SPACE)


@pytest.fixture
def kubelet(plane, installed, tmp_path, monkeypatch):
    """This process plays the code location's pod."""
    with Kubelet(plane, SPACE, tmp_path / "node") as kubelet:
        wait_for(lambda: [p for p in kubelet.pods("xtrain-code") if p["spec"].get("nodeName")])
        for name, value in kubelet.environment(kubelet.pods("xtrain-code")[0]).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("XTRAIN_CONTAINER_DIGEST", "")
        yield kubelet
        wait_for(lambda: not jobs(plane, SPACE) and not kubelet.pods("xtrain-worker"))


@pytest.fixture
def work(bench, tmp_path):
    def work(build, changes=None, cards=1):
        invocation, out = bench.invocation(changes), tmp_path / "scratch" / "out"
        out.mkdir(parents=True, exist_ok=True)
        invocation.home.root.mkdir(exist_ok=True)
        module = "" if ":" in build else "tests.runtime.k8s.stages:"
        job = Job(invocation, Pins(), Inputs({}), "key", out)
        return Work("checkpoint", module + build, job, {}, cards, invocation.recipe.hardware.nodes)

    return work


def launch(work, transcript=None):
    """The output or the error, and the run's log."""
    results = []

    @dg.asset
    def step(context: dg.AssetExecutionContext, launcher: WorkerLauncher):
        try:
            results.append(launcher.run(context, work, transcript or Transcript()))
        except XtrainError as error:
            results.append(error)
        return dg.MaterializeResult()

    with dg.DagsterInstance.ephemeral() as instance:
        run = dg.materialize([step], resources={"launcher": launcher_resource()}, instance=instance)
        return results[0], [entry.user_message for entry in instance.all_logs(run.run_id)]


def working(work, nodes=1):
    wait_for(lambda: len([*work.job.invocation.home.root.glob("working-*")]) == nodes)


def test_a_stage_runs_on_a_node_with_cards_and_is_heard(kubelet, work):
    transcript, work = Transcript(), work("describe", {"train.env": {"MINE": "$(HOME) stays"}})
    output, log = launch(work, transcript)

    (pod,) = kubelet.started
    container = pod["spec"]["containers"][0]
    assert pod["spec"]["nodeName"] in ("gpu-a", "gpu-b")
    assert container["resources"]["limits"] == {"amd.com/gpu": "1", "memory": "128Gi"}
    assert container["image"] == IMAGE
    assert (work.job.out / "result").read_text() == "made in a pod"
    assert [*work.job.out.parent.iterdir()] == [work.job.out]

    assert "hello" in transcript.lines
    assert transcript.steps == [(3, 3, "done")]
    assert "The worker printed:\nonly printed" in log
    assert "only printed" in kubelet.log_of(pod).read_text()

    seen = output.metrics
    assert (seen["MINE"], seen["HF_TOKEN"]) == ("$(HOME) stays", "from the Secret")
    assert seen["KUBECONFIG"] == os.devnull, "it was given no token"
    assert not {"DAGSTER_PG_PASSWORD", "XTRAIN_API_TOKEN"} & set(seen)


def test_a_stage_on_the_cpu_keeps_off_the_nodes_with_cards(kubelet, work):
    error, _ = launch(work("tests.resources.jobs:refuse", cards=0))
    assert (type(error), str(error)) == (UsageError, "rows.jsonl:3: not JSON.")
    assert [pod["spec"]["nodeName"] for pod in kubelet.started] == ["plain"]


def test_a_preempted_stage_saves_and_resumes_in_a_new_job(plane, kubelet, work):
    transcript, work = Transcript(), work("resume", cards=8)
    plane.kubectl("create", "priorityclass", "urgent", "--value=1000")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, work, transcript)
        working(work)
        (first,) = wait_for(lambda: kubelet.started)
        rival = {key: first["spec"][key] for key in ("containers", "volumes", "securityContext")}
        rival |= {"priorityClassName": "urgent", "tolerations": first["spec"]["tolerations"]}
        rival["nodeSelector"] = {"kubernetes.io/hostname": first["spec"]["nodeName"]}
        rival["serviceAccountName"] = "xtrain-worker"
        plane.call("POST", f"{kubelet.api}/pods", {"metadata": {"name": "rival"}, "spec": rival})
        output, _ = running.result(timeout=180)
    plane.call("DELETE", f"{kubelet.api}/pods/rival?gracePeriodSeconds=0")

    assert output.identity == "node 0"
    assert [path.name for path in work.job.out.iterdir()] == ["whole-0"]
    assert {pod["spec"]["nodeName"] for pod in kubelet.started} == {"gpu-a", "gpu-b"}
    assert any(line.startswith("The Job was interrupted.") for line in transcript.lines)


def test_two_nodes_are_an_indexed_job_that_starts_anew_when_one_is_lost(plane, kubelet, work):
    work = work("resume", {"hardware.nodes": 2}, cards=8)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, work)
        working(work, nodes=2)
        pods = sorted(kubelet.pods("xtrain-worker"), key=lambda pod: pod["spec"]["hostname"])
        plane.call("DELETE", f"{kubelet.api}/pods/{pods[1]['metadata']['name']}")
        output, _ = running.result(timeout=180)

    assert output.identity == "node 0"
    assert sorted(path.name for path in work.job.out.iterdir()) == ["whole-0", "whole-1"]
    assert {pod["spec"]["nodeName"] for pod in pods} == {"gpu-a", "gpu-b"}
    # What the cluster's DNS needs in order to answer for the first pod.
    first, variables = pods[0]["spec"], pods[1]["spec"]["containers"][0]["env"]
    address = f"{first['hostname']}.{first['subdomain']}"
    assert {"name": "XTRAIN_MASTER_ADDR", "value": address} in variables
    service = plane.call("GET", f"{kubelet.api}/services/{first['subdomain']}")["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= pods[0]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("build", "said"),
    [
        ("fail_on_the_second_node", "The second node's complaint."),
        ("die_on_the_second_node", "The worker was ended by SIGKILL"),
    ],
)
def test_one_nodes_failure_stops_all_and_is_not_tried_again(kubelet, work, build, said):
    error, _ = launch(work(build, {"hardware.nodes": 2}))
    assert str(error).startswith(said)
    assert len(kubelet.started) == 2


def test_a_pod_that_cannot_be_scheduled_is_reported_with_the_reason(kubelet, work):
    transcript = Transcript()
    error, _ = launch(work("describe", {"hardware.wait_minutes": 0.05}, cards=9), transcript)
    assert type(error) is TransientError
    assert "did not start within 0.05 minutes (hardware.wait_minutes)" in str(error)
    assert "Insufficient amd.com/gpu" in str(error)
    assert any(
        "Waiting. " in line and "Insufficient amd.com/gpu" in line for line in transcript.lines
    )


def test_no_node_starts_work_until_all_have_been_placed(kubelet, work):
    work = work("resume", {"hardware.nodes": 3, "hardware.wait_minutes": 0.1}, cards=8)
    error, _ = launch(work)
    assert "Insufficient amd.com/gpu" in str(error)
    assert len(kubelet.started) >= 2
    assert not [*work.job.invocation.home.root.glob("working-*")]


def test_a_result_is_kept_although_the_api_server_has_gone(plane, kubelet, work, monkeypatch):
    transcript, work, pods_of = Transcript(), work("describe"), Api.pods_of

    def gone(*_):
        raise TransientError("Kubernetes does not answer.")

    def until_the_pod_has_ended(api, job):
        wait_for(lambda: [p for p in pods_of(api, job) if p["status"]["phase"] == "Succeeded"])
        gone()

    monkeypatch.setattr(Api, "pods_of", until_the_pod_has_ended)
    monkeypatch.setattr(Api, "delete_job", gone)
    output, _ = launch(work, transcript)
    plane.kubectl("-n", SPACE, "delete", "jobs", "--all")
    assert (output.identity, (work.job.out / "result").read_text()) == ("x", "made in a pod")
    assert "may be left for Kubernetes to remove" in transcript.lines[-1]


def test_a_pod_that_a_quota_forbids_is_reported_with_the_reason(plane, kubelet, work):
    plane.kubectl("-n", SPACE, "create", "quota", "cards", "--hard=requests.amd.com/gpu=4")
    try:
        wait_for(lambda: plane.call("GET", f"{kubelet.api}/resourcequotas/cards")["status"])
        error, _ = launch(work("describe", {"hardware.wait_minutes": 0}, cards=8))
    finally:
        plane.kubectl("-n", SPACE, "delete", "quota", "cards")
    assert "exceeded quota: cards" in str(error)


def test_a_job_in_a_queue_waits_to_be_admitted(plane, kubelet, work, monkeypatch):
    monkeypatch.setenv("XTRAIN_K8S_QUEUE", "research")
    transcript = Transcript()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, work("describe"), transcript)
        wait_for(lambda: any("until its queue admits it" in line for line in transcript.lines))
        (job,) = jobs(plane, SPACE)
        path = f"/apis/batch/v1/namespaces/{SPACE}/jobs/{job['metadata']['name']}"
        plane.call("PATCH", path, {"spec": {"suspend": False}})
        assert running.result(timeout=180)[0].identity == "x"
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"


def test_a_job_that_someone_deletes_is_not_made_again(plane, kubelet, work):
    work = work("resume")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, work)
        working(work)
        plane.kubectl("-n", SPACE, "delete", "job", jobs(plane, SPACE)[0]["metadata"]["name"])
        error, _ = running.result(timeout=180)
    assert (type(error), len(kubelet.started)) == (StageError, 1)
    assert "Someone deleted" in str(error)


def test_a_pod_that_cannot_use_its_card_says_so(kubelet, work):
    kubelet.cpu_plays_the_card = False
    work = work("describe", {"hardware.gpus": 8, "train.backend": "trl_local"}, cards=8)
    on_cards = replace(work.job.invocation, device=gpu_resource().device_for(work.job.recipe))
    error, _ = launch(replace(work, job=replace(work.job, invocation=on_cards)))
    assert type(error) is UsageError
    assert "was given 8 × AMD Instinct MI300X, and can use" in str(error)


def test_a_volume_that_does_not_share_locks_is_refused(kubelet, work, monkeypatch):
    lock_on_this_node_only = lambda path: nullcontext(path.touch())  # noqa: E731
    monkeypatch.setattr("xtrain_dagster.resources.k8s.launcher.FileLock", lock_on_this_node_only)
    error, _ = launch(work("describe"))
    assert type(error) is UsageError
    assert "does not see the run's file lock" in str(error)


def test_the_run_monitor_misses_a_runs_job_unless_a_command_started_it(kubelet):
    folder = Path(os.environ["DAGSTER_HOME"])
    config = yaml.safe_load((folder / "dagster.yaml").read_text())
    (folder / "dagster.yaml").write_text(yaml.safe_dump({"run_launcher": config["run_launcher"]}))
    with open_instance(Home.from_environment()) as instance:
        health = [
            instance.run_launcher.check_run_worker_health(dg.DagsterRun("job", tags=tags))
            for tags in ({"dagster/image": IMAGE}, {})
        ]
    assert [each.status.name for each in health] == ["UNKNOWN", "RUNNING"]


def test_a_killed_runs_worker_saves_and_its_job_goes_with_the_runs_pod(
    plane, kubelet, work, tmp_path
):
    (tmp_path / "work").write_bytes(pickle.dumps(work := work("resume")))
    script = "from tests.runtime.k8s.test_jobs import *; launch(pickle.load(open('work', 'rb')))"
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        try:
            working(work)
        finally:
            run.kill()
    wait_for((work.job.invocation.home.root / "saved-0").exists)
    wait_for(lambda: kubelet.pods("xtrain-worker")[0]["status"]["phase"] == "Failed")
    assert jobs(plane, SPACE)
    plane.kubectl("-n", SPACE, "delete", "pod", os.environ["XTRAIN_K8S_POD"])
    wait_for(lambda: not jobs(plane, SPACE))
