"""A real Ollama on a free loopback port, with a home of its own and no cloud."""

import os
import shutil
from contextlib import contextmanager, suppress

import httpx2

from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess


def ollama_environment(folder, url):
    inherited = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models")}
    return inherited | own | {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}


@contextmanager
def running_ollama(folder):
    """Gives its address."""
    program = shutil.which("ollama")
    assert program, "This needs ollama on PATH. It is on conda-forge."
    url = f"http://127.0.0.1:{free_port()}"

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/api/tags", trust_env=False).is_success

    with (folder / "log").open("wb") as log:
        environment = ollama_environment(folder, url)
        with WatchedProcess([program, "serve"], environment, stdout=log, stderr=log) as server:
            wait_for(is_up)
            yield url
