"""Choosing among tokens on xtrain's own server."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from xtrain_dagster.inference.engine import Choice
from xtrain_dagster.inference.process import request

CHOOSE = "/choose"


@dataclass(frozen=True)
class DecoderChooser:
    url: str

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        """Raises aiohttp.ClientError, with the server's words if it refused."""
        return asyncio.run(self._ask(choices))

    async def _ask(self, choices: Sequence[Choice]) -> list[list[float]]:
        async with request("POST", self.url + CHOOSE, {"choices": choices}) as reply:
            if not reply.ok:
                raise aiohttp.ClientError(f"{reply.status} {await reply.text()}")
            chances: list[list[float]] = await reply.json()
            return chances
