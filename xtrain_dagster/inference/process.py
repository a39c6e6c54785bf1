"""An inference server as a child process on a private port. It never outlives its parent."""

import asyncio
import os
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess, ends_within, last_line
from xtrain_dagster.guard.variables import without_port_secrets
from xtrain_dagster.inference.command import KEY_VARIABLE, MIDDLEWARE, keyed
from xtrain_dagster.inference.programs import environment_of

LOOPBACK = "127.0.0.1"
START_SECONDS = 1800
STOP_SECONDS = 20
CHECK_SECONDS = 30
LOG_TAIL_BYTES = 4096
_KEY = secrets.token_hex(32)
"""What this process's servers ask for, and its requests send."""
AUTHORIZATION = {"Authorization": f"Bearer {_KEY}"}

Json = dict[str, Any]
Reply = AbstractAsyncContextManager[aiohttp.ClientResponse]


class ServerProcess:
    KEYED_ROUTE = "/v1/models"

    def __init__(self, program: Path, command: Callable[[int], list[str]], log: Path) -> None:
        """`command` is given the port, and runs in the environment of `program`."""
        port = free_port()
        self.url, self.log = f"http://{LOOPBACK}:{port}", log
        log.parent.mkdir(parents=True, exist_ok=True)
        words, environment = keyed(command(port), _KEY), self._environment(program, _KEY)
        with log.open("ab") as output:
            self._server = WatchedProcess(words, environment, stdout=output, stderr=output)

    def _environment(self, program: Path, key: str) -> dict[str, str]:
        environment = without_port_secrets(environment_of(program))
        imports = filter(None, [environment.get("PYTHONPATH"), str(MIDDLEWARE.parent)])
        return environment | {KEY_VARIABLE: key, "PYTHONPATH": os.pathsep.join(imports)}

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

    async def wait_until_up(self, name: str) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + START_SECONDS
        while self.is_running and clock() < deadline:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with request("GET", f"{self.url}/health", seconds=CHECK_SECONDS) as reply:
                    if reply.ok:
                        return await self._require_keyed(name)
            await asyncio.sleep(0.1)
        raise self.failure(f"The server for {name} did not start")

    async def _require_keyed(self, name: str) -> None:
        """Another version of the server might not take up the key, and would say nothing."""
        url = self.url + self.KEYED_ROUTE
        async with request("GET", url, key="wrong", seconds=CHECK_SECONDS) as reply:
            if reply.status != HTTPStatus.UNAUTHORIZED:
                raise self.failure(
                    f"The server for {name} answers without its key, so any web page could call it"
                )

    def stop(self) -> None:
        self._server.terminate()
        ends_within(self._server, STOP_SECONDS)
        self._server.stop()


def request(
    method: str, url: str, body: Json | None = None, key: str = _KEY, seconds: float | None = None
) -> Reply:
    """To one of this process's servers. By default it has no time limit: answers can take minutes.

    Each has its own connection, for the server may close a kept one just as it is used.
    """
    headers, limit = {"Authorization": f"Bearer {key}"}, aiohttp.ClientTimeout(total=seconds)
    return aiohttp.request(
        method, url, json=body, headers=headers, timeout=limit, read_bufsize=1 << 22
    )


async def first_choice(url: str, body: Json) -> Json:
    """Of a completion."""
    return (await post_json(url, body))["choices"][0]


async def post_json(url: str, body: Json) -> Any:
    """Raises aiohttp.ClientError, with the server's words if it refused."""
    async with request("POST", url, body) as reply:
        if not reply.ok:
            raise aiohttp.ClientError(f"{reply.status} {await reply.text()}")
        return await reply.json()
