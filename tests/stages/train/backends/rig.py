"""Translations and runs for the other trainers, with and without their environments."""

import socketserver
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.stages.train.rig import checkpoint_job
from xtrain_dagster.base.device import Device
from xtrain_dagster.programs.places import locate, setting_of
from xtrain_dagster.stages.train.backends.capabilities import with_whole_groups
from xtrain_dagster.stages.train.backends.workplace import plan

MI300X = Device(kind="rocm", name="AMD Instinct MI300X", arch="gfx942", memory_bytes=192 * 2**30)
METHODS = {
    **{kind: {"train.method.kind": kind} for kind in ("full", "lora", "dora", "qlora", "cpt")},
    "qlora in 8 bits": {"train.method": {"kind": "qlora", "quant_bits": 8}},
    **{
        kind: {"train.method": {"kind": kind, "adapter": {}}}
        for kind in ("dpo", "orpo", "kto", "grpo", "gspo")
    },
}


def installed(backend):
    if locate(backend) is None:
        pytest.fail(f"{backend} is not in XTRAIN_BACKENDS. Run: make test-backends")
    return {"train.backend": backend}


def empty_environment(folder, backend, monkeypatch, script="#!/bin/sh\n"):
    """One that claims to hold the program, whose command is `script`."""
    packages = (
        folder / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}" / "site-packages"
    )
    (packages / f"{backend}-1.0.dist-info").mkdir(parents=True)
    (packages / f"{backend}-1.0.dist-info" / "METADATA").write_text(
        f"Name: {backend}\nVersion: 1.0\n"
    )
    (folder / "pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python").symlink_to(sys._base_executable)
    command = folder / "bin" / ("primus-cli" if backend == "primus" else backend)
    command.write_text(script)
    command.chmod(0o755)
    monkeypatch.setenv(setting_of(backend), str(folder))
    return folder


def job_on(bench, changes, device=None, rows=None, validation=None):
    """A checkpoint's job, on a device that need not be here."""
    invocation = bench.invocation
    with pytest.MonkeyPatch.context() as patch:
        if device:
            patch.setattr(bench, "invocation", lambda changes: invocation(changes, device=device))
        return checkpoint_job(bench, changes, rows, validation)


def task_for(bench, backend, changes=None, device=None, **data):
    job = job_on(bench, {"train.backend": backend} | (changes or {}), device, **data)
    file = job.invocation.file.model_copy(update={"recipe": with_whole_groups(job.recipe)[0]})
    job = replace(job, invocation=replace(job.invocation, file=file))
    return plan(job, job.out), job


def translated(bench, backend, changes=None, device=None):
    return task_for(bench, backend, changes, device)[0].translate()


@contextmanager
def listening_proxy(monkeypatch):
    """Gives the first line of each request that any library then tries to make."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield requests
        server.shutdown()
