"""Stands in for the kubelet: a bound pod's command runs as a local process.

It gets the pod's variables, volumes and service account. Mount paths move under one folder, and
every address and port moves to loopback. Images, limits and security contexts have no effect.
"""

import base64
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tests.paths import ROOT
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.ports import free_port

NAME = "app.kubernetes.io/name"
PORTS = ("3000", "4000", "5432", "8321", "29500")


class Kubelet:
    def __init__(self, plane, namespace, root):
        self.plane, self.namespace, self.root = plane, namespace, root
        self.api = f"/api/v1/namespaces/{namespace}"
        self.ports = defaultdict(free_port)
        self.runs = {"xtrain-run", "xtrain-worker"}
        """Pods of other names stay pending."""
        self.cpu_plays_the_card = True
        self.started, self.processes, self.reported = [], {}, set()
        self.failure, self.stopping = None, threading.Event()
        self.thread = threading.Thread(target=self._loop, daemon=True)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.thread.join()
        for process in self.processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if self.failure:
            raise self.failure

    def pods(self, name=None):
        pods = self.plane.call("GET", f"{self.api}/pods")["items"]
        return [pod for pod in pods if name in (None, pod["metadata"].get("labels", {}).get(NAME))]

    def log_of(self, pod):
        return self.root / f"{pod['metadata']['name']}.log"

    def environment(self, pod):
        """Mounts its ConfigMaps too."""
        spec, container = pod["spec"], pod["spec"]["containers"][0]
        self._mount(pod)
        variables = {}
        for source in container.get("envFrom", []):
            ((kind, reference),) = source.items()
            variables |= self._data(kind, reference["name"])
        for entry in container.get("env", []):
            variables[entry["name"]] = self._value(entry, pod)
        variables = {name: self.localised(value, pod) for name, value in variables.items()}
        has_token = any(each["name"].startswith("kube-api-access") for each in spec["volumes"])
        account = self.plane.kubeconfig_of(self.namespace, spec["serviceAccountName"])
        return variables | {
            "KUBECONFIG": str(account) if has_token else os.devnull,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "-1",
            "HIP_VISIBLE_DEVICES": "-1",
        }

    def localised(self, text, pod):
        mounts = [mount["mountPath"] for mount in pod["spec"]["containers"][0]["volumeMounts"]]
        if any(f"{text}/".startswith(f"{mount}/") for mount in mounts if mount != "/tmp"):
            return f"{self.root}{text}"
        ports = rf"(^|^--port=|port: )({'|'.join(PORTS)})$"
        text = re.sub(ports, lambda m: f"{m[1]}{self.ports[m[2]]}", text, flags=re.M)
        hosts = r"0\.0\.0\.0$|xtrain-code$|^xtrain-postgres$|^.+\.xtrain-workers$"
        return re.sub(hosts, "127.0.0.1", text, flags=re.M)

    def _loop(self):
        try:
            while not self.stopping.wait(0.3):
                for pod in self.pods():
                    if pod["spec"].get("nodeName"):
                        self._tend(pod)
        except Exception as error:
            self.failure = error

    def _tend(self, pod):
        name, leaving = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        process = self.processes.get(name)
        if not process and not leaving and pod["metadata"].get("labels", {}).get(NAME) in self.runs:
            self._start(pod)
        elif process and process.poll() is None:
            if leaving and (name, "TERM") not in self.reported:
                self.reported.add((name, "TERM"))
                process.terminate()
        elif process and (name, "end") not in self.reported:
            self.reported.add((name, "end"))
            code = process.returncode if process.returncode >= 0 else 128 - process.returncode
            self._report(pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})
        elif leaving:
            self.plane.call("DELETE", f"{self.api}/pods/{name}?gracePeriodSeconds=0")

    def _start(self, pod):
        container, environment = pod["spec"]["containers"][0], self.environment(pod)
        command = [self.localised(word, pod) for word in container["args"]]
        if self.cpu_plays_the_card and "amd.com/gpu" in container["resources"]["limits"]:
            _move_to_cpu(Path(command[-1], "job.pickle"))
        # A run reads its image's digest from the status as soon as it starts.
        self._report(pod, "Running", {"running": {}})
        with self.log_of(pod).open("w") as log:
            self.processes[pod["metadata"]["name"]] = subprocess.Popen(
                command,
                cwd=self.localised(container["workingDir"], pod),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started.append(pod)

    def _report(self, pod, phase, state):
        container = pod["spec"]["containers"][0]
        status = {key: container[key] for key in ("name", "image")}
        status |= {"imageID": f"example.com/xtrain@sha256:{'d' * 64}", "state": state}
        body = {"status": {"phase": phase, "containerStatuses": [status]}}
        self.plane.call("PATCH", f"{self.api}/pods/{pod['metadata']['name']}/status", body)

    def _mount(self, pod):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            target, files = Path(f"{self.root}{mount['mountPath']}"), {}
            if source := volumes[mount["name"]].get("configMap"):
                files = self._data("configMapRef", source["name"])
            if files and "subPath" in mount:
                files = {target.name: self.localised(files[mount["subPath"]], pod)}
                target = target.parent
            target.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                if not (target / name).exists():
                    (target / name).write_text(content)

    def _data(self, kind, name):
        plural = "secrets" if kind.startswith("secret") else "configmaps"
        data = self.plane.call("GET", f"{self.api}/{plural}/{name}").get("data", {})
        if plural == "secrets":
            return {key: base64.b64decode(value).decode() for key, value in data.items()}
        return data

    def _value(self, entry, pod):
        if "valueFrom" not in entry:
            return entry.get("value", "")
        ((kind, source),) = entry["valueFrom"].items()
        if kind != "fieldRef":
            return self._data(kind, source["name"])[source["key"]]
        value = pod
        for part in re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", source["fieldPath"]).groups():
            value = value[part] if part else value
        return value


def _move_to_cpu(file):
    with suppress(FileNotFoundError):  # Its run has just ended.
        build, job = pickle.loads(file.read_bytes())
        if job.invocation.device.kind != "cpu":
            invocation = replace(
                job.invocation, device=Device(kind="cpu", name="a card's stand-in")
            )
            file.write_bytes(pickle.dumps((build, replace(job, invocation=invocation))))
