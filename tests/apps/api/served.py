"""`xtrain api`, or `xtrain up --api`, in a process of its own."""

import json
import os
import subprocess
import threading

import httpx2

from tests.apps.api.rig import ENDED, V1, Caller
from tests.daemon import Up
from tests.product import XTRAIN
from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port

TOKEN = "s3cret"


class Served(Up, Caller):
    def __init__(self, folder, root, *, with_ui=False):
        super().__init__(folder)
        self.url, self.root = f"http://127.0.0.1:{(api_port := free_port())}", root
        self.ready = "The UI is at" if with_ui else "The job API is at"
        ports = ["up", "--api", "--port", self.port, "--api-port"] if with_ui else ["api", "--port"]
        self.command = [*XTRAIN, *map(str, [*ports, api_port, "--allow-root", root])]
        self.client = httpx2.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {TOKEN}"},
            timeout=120,
            trust_env=False,
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def start(self):
        environment = os.environ | {"XTRAIN_API_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                self.command, stdout=output, stderr=output, env=environment
            )
        wait_for(lambda: self.ready in self.log.read_text() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log.read_text()

    def finish(self, job_uuid, expected="completed"):
        wait_for(lambda: self.status(job_uuid)["status"] in ENDED, 1200)
        assert self.status(job_uuid)["status"] == expected, self.job_log(job_uuid)
        return self.status(job_uuid)

    def follow(self, job_uuid):
        """A thread that reads the job's events, and notes the job's status as each arrives."""

        def read():
            query, accept = {"job_uuid": job_uuid}, {"accept": "text/event-stream"}
            with self.client.stream("GET", f"{V1}/job/logs", params=query, headers=accept) as reply:
                for line in filter(None, reply.iter_lines()):
                    frame = json.loads(line.removeprefix("data: "))
                    status = self.status(frame["job_uuid"])["status"]
                    thread.lines += [(status, text) for text in frame["log_lines"]]

        thread = threading.Thread(target=read, daemon=True)
        thread.lines = []
        thread.start()
        return thread
