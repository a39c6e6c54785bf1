"""The API in this process."""

import time
from datetime import UTC, datetime

import dagster as dg
from starlette.testclient import TestClient

from tests.apps.api.bodies import ROWS, dialogs, rows_dataset, stock
from xtrain_dagster.apps.api.app import build_app
from xtrain_dagster.apps.api.jobs import Jobs
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.home import Home
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_TOKEN
from xtrain_dagster.recipe.load import load_recipe

V1, CLASSIC = "/v1/post-training", "/post_training"
SFT, DPO = f"{V1}/supervised-fine-tune", f"{V1}/preference-optimize"
CLASSIC_SFT, CLASSIC_DPO = f"{CLASSIC}/supervised_fine_tune", f"{CLASSIC}/preference_optimize"
ENDED = ("completed", "failed", "cancelled")


class Caller:
    """Needs a `client`."""

    def get(self, path, **query):
        return self._ok(self.client.get(path, params=query))

    def post(self, path, body):
        return self._ok(self.client.post(path, json=body))

    def refusal(self, path, body, status=400):
        reply = self.client.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]["detail"]

    def status(self, job_uuid="j1"):
        return self.get(f"{V1}/job/status", job_uuid=job_uuid)

    def artifacts(self, job_uuid="j1"):
        return self.get(f"{V1}/job/artifacts", job_uuid=job_uuid)

    def job_log(self, job_uuid="j1"):
        return "\n".join(self.get(f"{V1}/job/logs", job_uuid=job_uuid)["log_lines"])

    def cancel(self, job_uuid="j1"):
        return self.post(f"{V1}/job/cancel", {"job_uuid": job_uuid})

    def names(self):
        return [job["job_uuid"] for job in self.get(f"{V1}/jobs")["data"]]

    def _ok(self, reply):
        assert reply.status_code == 200, reply.text
        return reply.json()


class Api(Caller):
    def __init__(self, folder):
        self.home, self.root = Home(folder.resolve() / "home"), stock(folder.resolve() / "root")
        self.restart()
        self.post("/v1/datasets", rows_dataset("d1", dialogs(ROWS[:64])))

    def restart(self, token=None, **changes):
        limits = {"max_body_bytes": 1 << 20, "max_download_bytes": 1 << 20, "max_queue": 100}
        fields = {"home": self.home, "roots": [self.root], "cancel_seconds": 0, **limits}
        self.settings = ApiSettings(**fields | changes)
        app = build_app(self.settings, Guard(API_TOKEN, token))
        self.client = TestClient(app, base_url="http://127.0.0.1")

    def folder(self, job_uuid="j1"):
        return Jobs(self.home).find(job_uuid)

    def end(self, job_uuid):
        """As the dispatcher would."""
        self.folder(job_uuid).update(status="cancelled", completed_at=datetime.now(UTC))
        Jobs(self.home).close(self.folder(job_uuid))

    def recipe(self, job_uuid="j1"):
        return load_recipe(self.folder(job_uuid).recipe).recipe


class Works:
    def __init__(self, api, instance):
        self.api, self.instance = api, instance
        self.restart()

    def restart(self):
        from xtrain_dagster.apps.api.dispatcher import Dispatcher
        from xtrain_dagster.launching.queue import Queue

        self.dispatcher = Dispatcher(self.api.settings, Queue(self.instance, self.api.home))

    def runs(self, *statuses):
        wanted = [dg.DagsterRunStatus(status) for status in statuses]
        return self.instance.get_runs(dg.RunsFilter(statuses=wanted or None), ascending=True)

    def execute(self, run):
        """What the daemon and a code server do with a queued run."""
        from dagster._core.definitions.job_base import InMemoryJob
        from dagster._core.execution.api import execute_run_iterator

        from xtrain_dagster.assets.assembly import build_definitions

        job = build_definitions([], self.api.home).resolve_job_def(run.job_name)
        starting = dg.DagsterEvent("PIPELINE_STARTING", run.job_name)
        self.instance.report_dagster_event(starting, run.run_id)
        run = self.instance.get_run_by_id(run.run_id)
        list(execute_run_iterator(InMemoryJob(job), run, self.instance))

    def finish(self, job_uuid="j1", expected="completed"):
        deadline = time.monotonic() + 600
        while (status := self.api.status(job_uuid))["status"] not in ENDED:
            assert time.monotonic() < deadline, self.api.job_log(job_uuid)
            assert not self.dispatcher._retry_at, "the dispatcher met a fault"
            self.dispatcher.turn()
            for run in self.runs("QUEUED"):
                self.execute(run)
            time.sleep(0.02)
        assert status["status"] == expected, self.api.job_log(job_uuid)
        return status
