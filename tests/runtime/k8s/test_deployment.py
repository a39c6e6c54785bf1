"""The shipped servers on a real PostgreSQL and control plane. The CPU plays the MI300X."""

import base64
import json
import re
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import grpc
import psycopg2
import pytest
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.bench import Bench
from tests.product import gated_recipe
from tests.runtime.k8s.installing import SERVERS, evict, install, jobs, render
from tests.runtime.k8s.kubelet import NAME, Kubelet
from tests.runtime.k8s.postgres import postgres
from tests.waiting import wait_for
from xtrain_dagster.releases.registry import Registry

pytestmark = pytest.mark.k8s
SPACE = "training"
ON_A_CARD = {"hardware.name": "mi300x", "hardware.gpus": 1, "train.backend": "trl_local"}
RECIPES = {
    "watched": {"automation.on_new_data": True, "automation.settle_seconds": 0},
    "nightly": {"automation.nightly": True, "automation.cron": "* * * * *"},
    "spread": {"hardware.nodes": 2, "train.schedule.epochs": 2},
    "endless": {"train.schedule.epochs": 100, "train.batch.per_device": 1},
}
LOCATION = {"repositoryLocationName": "xtrain", "repositoryName": "__repository__"}


@dataclass
class Deployment:
    kubelet: Kubelet

    @property
    def home(self):
        return self.kubelet.root / "var/lib/xtrain"

    @cached_property
    def database(self):
        return self.kubelet.environment(self.pod("xtrain-postgres"))

    def pod(self, name):
        return self.kubelet.pods(name)[0]

    def require_no_crash(self):
        assert self.kubelet.failure is None
        for pod in self.kubelet.started:
            if pod["metadata"]["labels"][NAME] != "xtrain-worker":
                status = self.kubelet.processes[pod["metadata"]["name"]].poll()
                assert not status, self.kubelet.log_of(pod).read_text()

    def workers(self, *recipes):
        started = self.kubelet.started
        return [pod for pod in started if pod["metadata"]["labels"].get("xtrain/recipe") in recipes]

    def sql(self, query, *values):
        address = {"host": "127.0.0.1", "port": self.kubelet.ports["5432"], "user": "dagster"}
        connection = psycopg2.connect(**address, password=self.database["POSTGRES_PASSWORD"])
        with closing(connection):
            cursor = connection.cursor()
            cursor.execute(query, values)
            return cursor.fetchall()

    def runs(self, recipe):
        query = "SELECT run_id, status FROM runs WHERE pipeline_name = %s ORDER BY id"
        return self.sql(query, f"{recipe}_pipeline")

    def log(self, run_id):
        events = self.sql("SELECT event FROM event_logs WHERE run_id = %s ORDER BY id", run_id)
        events = [json.loads(event) for (event,) in events]
        return "\n".join(f"{event['user_message']} {event['dagster_event']}" for event in events)

    def ending(self, recipe):
        def ended():
            self.require_no_crash()
            time.sleep(1)
            return [r for r in self.runs(recipe) if r[1] in ("SUCCESS", "FAILURE", "CANCELED")]

        return wait_for(ended, seconds=600)[0]

    def graphql(self, query, **variables):
        address = f"http://127.0.0.1:{self.kubelet.ports['3000']}/graphql"
        body = {"query": query, "variables": variables}
        token = self.kubelet.environment(self.pod("xtrain-webserver"))["XTRAIN_API_TOKEN"]
        headers = {"Authorization": f"Bearer {token}"}
        answer = urllib3.request("POST", address, json=body, headers=headers, timeout=120)
        return answer.json()["data"]

    def execute(self, pod, command):
        """As `kubectl exec` does."""
        options = {"cwd": self.kubelet.root / "data", "env": self.kubelet.environment(pod)}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)

    def passes(self, name, kind):
        pod = self.pod(name)
        self.require_no_crash()
        probe = pod["spec"]["containers"][0][kind]
        if "exec" in probe:
            with self.execute(pod, probe["exec"]["command"]) as process:
                process.communicate()
            return process.returncode == 0
        request = probe.get("httpGet") or probe["grpc"]
        address = f"127.0.0.1:{self.kubelet.ports[str(request['port'])]}"
        with suppress(urllib3.exceptions.HTTPError, grpc.RpcError):
            if "httpGet" in probe:
                return urllib3.request("GET", f"http://{address}{request['path']}").status == 200
            with grpc.insecure_channel(address) as channel:
                question = health_pb2.HealthCheckRequest(service=request["service"])
                answer = health_pb2_grpc.HealthStub(channel).Check(question, timeout=20)
                return answer.status == answer.SERVING
        return False


@pytest.fixture(scope="module")
def deployment(plane, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("deployment")
    bench = Bench(folder, Path("model"))
    recipes = [gated_recipe(bench, ON_A_CARD | own, name) for name, own in RECIPES.items()]
    (folder / "recipes/model").symlink_to(tiny_model)
    out = render(folder / "k8s", *recipes, "--namespace", SPACE, "--overlay", "mi300x")
    (out / "secrets/credentials.env").write_text("XTRAIN_API_ROOTS=/data\n")
    install(plane, out, SPACE)
    with Kubelet(plane, SPACE, folder / "node") as kubelet:
        deployment = Deployment(kubelet)
        kubelet.environment(deployment.pod("xtrain-code"))
        # `kubectl exec` needs a kubelet, so a function of that name runs what it is given.
        kubectl = 'kubectl() { [ "$3" = rollout ] || "${@:7:4}" -C "$ROOT${!#}"; }; . "$0"'
        upload = ["bash", "-c", f"ROOT={kubelet.root}; {kubectl}", out / "generated/upload.sh"]
        subprocess.run(upload, check=True)
        with postgres(deployment.database, kubelet.ports["5432"]):
            # One at a time: here nothing restarts a server that loses the race to make the tables.
            for name in ("xtrain-code", "xtrain-webserver", "xtrain-api"):
                kubelet.runs.add(name)
                wait_for(lambda name=name: deployment.passes(name, "startupProbe"), seconds=300)
            kubelet.runs.add("xtrain-daemon")
            yield deployment


def test_the_sensor_starts_a_run_that_trains_on_a_node_with_cards_and_releases(plane, deployment):
    run_id, status = deployment.ending("watched")
    assert status == "SUCCESS", deployment.log(run_id)
    tags = dict(deployment.sql("SELECT key, value FROM run_tags WHERE run_id = %s", run_id))
    assert tags["dagster/sensor_name"] == "watched_on_new_data"

    registry = Registry(deployment.home / "releases/watched")
    assert registry.live_number() == 1
    assert registry.snapshot().releases[0].verdict == "pass"
    receipt = json.loads(next(registry.root.glob("live/**/receipt.json")).read_text())
    assert f"sha256:{'d' * 64}" in base64.b64decode(receipt["payload"]).decode()

    # The two recipes differ in nothing but their trigger, so either may have built a stage.
    started, workers = deployment.kubelet.started, deployment.workers("watched", "nightly")
    stages = {pod["metadata"]["labels"]["xtrain/stage"] for pod in workers}
    assert stages == {"checkpoint", "baseline_report", "eval_report"}
    for pod in workers:
        assert pod["spec"]["nodeName"] in ("gpu-a", "gpu-b")
        assert pod["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"] == "1"
    own = next(pod for pod in started if pod["metadata"]["labels"].get("dagster/run-id") == run_id)
    assert (own["spec"]["nodeName"], own["spec"]["serviceAccountName"]) == ("plain", "xtrain")

    bundle = registry.root / "live/bundle/kubernetes.yaml"
    plane.kubectl("-n", SPACE, "apply", "--dry-run=server", "--validate=strict", "-f", bundle)


def test_the_schedule_starts_a_run_that_releases(deployment):
    run_id, status = deployment.ending("nightly")
    assert status == "SUCCESS", deployment.log(run_id)
    tags = dict(deployment.sql("SELECT key, value FROM run_tags WHERE run_id = %s", run_id))
    assert tags["dagster/schedule_name"] == "nightly_nightly"
    assert Registry(deployment.home / "releases/nightly").live_number() == 1


def test_training_resumes_after_an_eviction_and_terminating_deletes_its_job(plane, deployment):
    invocation = """mutation($selector: JobOrPipelineSelector!) {
        launchRun(executionParams: {selector: $selector}) { ... on LaunchRunSuccess { run { id } } }
    }"""
    answer = deployment.graphql(invocation, selector=LOCATION | {"jobName": "endless_pipeline"})
    run_id = answer["launchRun"]["run"]["id"]

    def logged(pattern):
        def found():
            time.sleep(1)
            assert deployment.runs("endless")[0][1] != "FAILURE", deployment.log(run_id)
            return re.search(pattern, deployment.log(run_id), re.M)

        return wait_for(found, seconds=600)

    reached = int(logged(r"^([1-9]\d*)/\d{4,} ")[1])
    evict(plane, deployment.pod("xtrain-worker"))
    logged("The Job was interrupted.*EvictionByEvictionAPI")
    assert int(logged(r"Resuming after step (\d+)")[1]) >= reached

    assert len(jobs(plane, SPACE)) == 1
    deployment.graphql(
        "mutation($id: String!) { terminateRun(runId: $id) {__typename} }", id=run_id
    )
    assert deployment.ending("endless") == (run_id, "CANCELED")
    assert not jobs(plane, SPACE)
    assert not deployment.kubelet.pods("xtrain-worker")
    assert not [
        job for job in jobs(plane, SPACE, "xtrain-run") if run_id in job["metadata"]["name"]
    ]


def test_with_nothing_new_the_schedule_and_the_sensor_start_nothing(deployment):
    def skipped(reason):
        return deployment.sql("SELECT 1 FROM job_ticks WHERE tick_body LIKE %s", f"%{reason}%")

    wait_for(lambda: skipped("No new data.") and skipped("Nothing has changed since"), seconds=300)
    assert (len(deployment.runs("watched")), len(deployment.runs("nightly"))) == (1, 1)


def test_a_command_in_a_pod_trains_on_two_nodes_in_the_same_instance(deployment):
    command = ["xtrain", "run", "spread", "--to", "checkpoint", "--json"]
    with deployment.execute(deployment.pod("xtrain-code"), command) as process:
        outcome = json.loads(process.communicate()[0])
    assert outcome["ok"], outcome["error"]
    assert outcome["stages"]["checkpoint"]["metrics"]["devices"] == 2
    assert len(deployment.workers("spread")) == 2
    assert deployment.runs("spread") == [(outcome["run_id"], "SUCCESS")]
    assert not [*deployment.home.glob("dagster/**/*.db")]


def test_a_job_of_the_api_runs_in_a_pod_of_its_own(deployment):
    data = deployment.kubelet.root / "data"
    job = {"job_uuid": "first", "model": str(data / "model"), "algorithm": "full"}
    job["dataset"] = {"content_url": (data / "data/rows.jsonl").as_uri()}
    job["optimizer_config"] = {"optimizer_type": "adamw", "lr": 0.001, "weight_decay": 0}
    job["training_config"] = {"n_epochs": 1, "batch_size": 8}
    token = deployment.kubelet.environment(deployment.pod("xtrain-api"))["XTRAIN_API_TOKEN"]
    address = f"http://127.0.0.1:{deployment.kubelet.ports['8321']}/post_training"
    headers = {"Authorization": f"Bearer {token}"}
    answer = urllib3.request("POST", f"{address}/supervised_fine_tune", json=job, headers=headers)
    assert answer.status == 200, answer.data
    run_id, status = deployment.ending("adhoc")
    assert status == "SUCCESS", deployment.log(run_id)
    assert "Created the Job" in deployment.log(run_id)


@pytest.mark.parametrize("name", sorted(SERVERS - {"xtrain-postgres"}))
def test_each_server_passes_its_liveness_probe(deployment, name):
    wait_for(lambda: deployment.passes(name, "livenessProbe"))
