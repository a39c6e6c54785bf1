"""The real kubo, offline and on loopback."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2

from tests.stages.data.servers import program, running
from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port


@contextmanager
def offline_kubo(folder, settings=None):
    environment = os.environ | {"IPFS_PATH": str(folder / "repo"), "IPFS_TELEMETRY": "off"}

    def ipfs(*arguments):
        command = [program("ipfs"), *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def is_up():
        try:
            return httpx2.get(f"{gateway}/ipfs/bafkqaaa").is_success
        except httpx2.TransportError:
            return False

    ipfs("init", "--profile=test")  # On loopback, with no peers to call.
    ipfs("config", "--json", "AutoConf.Enabled", "false")
    port = free_port()
    gateway, addresses = (
        f"http://127.0.0.1:{port}",
        {"Addresses.Gateway": f"/ip4/127.0.0.1/tcp/{port}"},
    )
    for name, value in (addresses | (settings or {})).items():
        ipfs("config", name, value)
    with running([program("ipfs"), "daemon", "--offline"], folder, environment):
        wait_for(is_up, 60)
        api = wait_for(lambda: (folder / "repo" / "api").read_text().rpartition("/")[2])
        yield SimpleNamespace(
            gateway=gateway,
            api=f"http://127.0.0.1:{api}",
            ipfs=ipfs,
            add=lambda *arguments: ipfs("add", "-Q", "-r", *arguments),
        )
