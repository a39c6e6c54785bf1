"""Choosing among tokens on xtrain's own server."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from xtrain_dagster.inference.engine import Choice
from xtrain_dagster.inference.process import post_json

CHOOSE = "/choose"


@dataclass(frozen=True)
class DecoderChooser:
    url: str

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        """Raises aiohttp.ClientError, with the server's words if it refused."""
        return asyncio.run(post_json(self.url + CHOOSE, {"choices": choices}))
