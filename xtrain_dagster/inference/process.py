"""An inference server as a child process on a private port. It never outlives its parent."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import aiohttp

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess, ends_within, last_line
from xtrain_dagster.guard.variables import without_port_secrets
from xtrain_dagster.inference.keyed import KEY_VARIABLE, MIDDLEWARE, keyed
from xtrain_dagster.inference.programs import environment_of

LOOPBACK = "127.0.0.1"
START_SECONDS = 1800
STOP_SECONDS = 20
LOG_TAIL_BYTES = 4096
_KEY = secrets.token_hex(32)
"""What this process's servers ask for, and its clients send."""


class ServerProcess:
    def __init__(self, program: Path, command: Callable[[int], list[str]], log: Path) -> None:
        """`command` is given the port, and runs in the environment of `program`."""
        port = free_port()
        self.url, self.log = f"http://{LOOPBACK}:{port}", log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._server = WatchedProcess(
                keyed(command(port), _KEY), _environment(program), stdout=output, stderr=output
            )

    @property
    def is_running(self) -> bool:
        return self._server.poll() is None

    def failure(self, what: str) -> StageError:
        """`what` went wrong, with the last line of the server's log if it has ended."""
        if self.is_running:
            return StageError(f"{what}. See {self.log}")
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
            last = last_line(file.read().decode(errors="replace"))
        return StageError(
            f"{what} (exit code {self._server.returncode}): {last[-300:]}\nSee {self.log}"
        )

    async def wait_until_up(self, client: aiohttp.ClientSession, name: str) -> None:
        clock = asyncio.get_running_loop().time
        deadline, patience = clock() + START_SECONDS, aiohttp.ClientTimeout(total=30)
        while self.is_running and clock() < deadline:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with client.get(f"{self.url}/health", timeout=patience) as reply:
                    if reply.ok:
                        return await self._require_keyed(client, name)
            await asyncio.sleep(0.25)
        raise self.failure(f"The server for {name} did not start")

    async def _require_keyed(self, client: aiohttp.ClientSession, name: str) -> None:
        """Another version of the server might not take up the key, and would say nothing."""
        wrong, patience = {"Authorization": "Bearer wrong"}, aiohttp.ClientTimeout(total=30)
        async with client.get(f"{self.url}/v1/models", headers=wrong, timeout=patience) as reply:
            if reply.status != HTTPStatus.UNAUTHORIZED:
                raise self.failure(
                    f"The server for {name} answers without its key, so any web page could call it"
                )

    def stop(self) -> None:
        self._server.terminate()
        ends_within(self._server, STOP_SECONDS)
        self._server.stop()


def _environment(program: Path) -> dict[str, str]:
    environment = without_port_secrets(environment_of(program))
    imports = filter(None, [environment.get("PYTHONPATH"), str(MIDDLEWARE.parent)])
    return environment | {KEY_VARIABLE: _KEY, "PYTHONPATH": os.pathsep.join(imports)}


def open_client() -> aiohttp.ClientSession:
    """For this process's own servers. It has no time limit, for an answer may take minutes."""
    # A kept connection can be closed by the server just as a request is sent down it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector,
        headers={"Authorization": f"Bearer {_KEY}"},
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=1 << 22,
    )
