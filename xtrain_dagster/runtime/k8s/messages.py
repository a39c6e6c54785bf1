"""Reading from a Job's pods: their Pipes messages, and what they print."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg

from xtrain_dagster.runtime.k8s.exchange import Exchange, Request, Tail

PRINTED_EVERY_SECONDS = 5
PRINTED_CHARACTERS = 4000
"""Of each batch, so that a talkative library cannot swamp the event log."""


class VolumeReader(dg.PipesMessageReader):
    """Dagster's own file reader keeps its file open, and so on NFS reads late or half a line."""

    def __init__(self, exchange: Exchange, nodes: int) -> None:
        self.tails = [Tail(exchange.messages(node)) for node in range(nodes)]
        self.handler: dg.PipesMessageHandler | None = None

    @contextmanager
    def read_messages(self, handler: dg.PipesMessageHandler) -> Iterator[dict[str, Any]]:
        self.handler = handler
        yield {"path": str(self.tails[0].path)}

    def poll(self) -> None:
        """Every message of the first node, and only the errors of the others."""
        assert self.handler is not None
        for node, tail in reversed([*enumerate(self.tails)]):
            for message in map(json.loads, tail.read().splitlines()):
                if node == 0 or "error" in (message["params"] or {}).get("payload", ()):
                    self.handler.handle_message(message)

    def no_messages_debug_text(self) -> str:
        return "The worker's pod did not get as far as starting its work."


class Printed:
    """Nobody has a shell on the shared volume, so the workers' output goes to the run's log."""

    def __init__(self, request: Request, log: Callable[[str], None]) -> None:
        self.tails = [Tail(request.log_of(node)) for node in range(request.nodes)]
        self.log, self.next_batch = log, 0.0

    def poll(self, *, last: bool = False) -> None:
        if not last and time.monotonic() < self.next_batch:
            return
        self.next_batch = time.monotonic() + PRINTED_EVERY_SECONDS
        for node, tail in enumerate(self.tails):
            if text := tail.read().decode(errors="replace").replace("\0", "").strip():
                who = f"Node {node}" if len(self.tails) > 1 else "The worker"
                cut = "…" if len(text) > PRINTED_CHARACTERS else ""
                self.log(f"{who} printed:\n{cut}{text[-PRINTED_CHARACTERS:]}")
