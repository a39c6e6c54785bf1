"""A server on loopback, and the clients that load it."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import openai

from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess, python_module
from xtrain_dagster.guard.variables import without_port_secrets
from xtrain_dagster.inference.programs import environment_of
from xtrain_dagster.releases.released import Released

XTRAIN = python_module("xtrain_dagster.cli")
CLIENTS = 8
MOST_TOKENS = 16
WARM_UP = [f"Is anyone there? This is client {n}." for n in range(CLIENTS)]


class Load(NamedTuple):
    answers: list[str]
    rate: float
    """Requests a second."""


@dataclass(frozen=True)
class Clients:
    client: openai.OpenAI
    model: str
    system_prompt: str | None
    settings: dict[str, Any]
    server: int
    """Its process id."""

    def ask(self, texts: Sequence[str]) -> Load:
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = [*pool.map(self._answer, texts)]
        return Load(answers, len(texts) / (time.perf_counter() - began))

    def _answer(self, text: str) -> str:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        messages: Any = [*system, {"role": "user", "content": text}]
        chat = self.client.chat.completions
        reply = chat.create(model=self.model, messages=messages, **self.settings)
        return (reply.choices[0].message.content or "").strip()


@contextmanager
def clients_of(command: list[str], model: str, release: Released | None) -> Iterator[Clients]:
    """With `release`, they send what it needs of them. Without, only the user's text."""
    port, environment = free_port(), without_port_secrets(environment_of(Path(sys.executable)))
    url, command = (
        f"http://127.0.0.1:{port}",
        [*command, "--host", "127.0.0.1", "--port", str(port)],
    )
    with (
        tempfile.TemporaryFile() as log,
        WatchedProcess(command, environment, stdout=log, stderr=log, grace_seconds=10) as server,
        httpx2.Client(trust_env=False, timeout=600) as http,
    ):
        while not _is_up(http, url):
            if server.poll() is not None:
                log.seek(0)
                sys.exit(f"{command} ended:\n{log.read().decode(errors='replace')[-2000:]}")
            time.sleep(0.5)
        transport: Any = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=transport
        )
        if release:
            settings = {"temperature": 0, "max_tokens": MOST_TOKENS}
            clients = Clients(client, model, release.answering.system_prompt, settings, server.pid)
        else:
            clients = Clients(client, model, None, {}, server.pid)
        clients.ask(WARM_UP)
        yield clients


def _is_up(http: httpx2.Client, url: str) -> bool:
    with suppress(httpx2.TransportError):
        return http.get(f"{url}/health").is_success
    return False
