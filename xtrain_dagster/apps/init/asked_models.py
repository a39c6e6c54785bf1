"""The teacher and the judge of a new recipe."""

import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.data.sources.urls import bare, is_url
from xtrain_dagster.stages.train.memory import GIB, device_class

# The GiB that it needs, and its name. None of them thinks aloud, which would use up its reply.
TEACHERS = {
    "gpu": (
        (76, "Qwen/Qwen3-30B-A3B-Instruct-2507"),
        (39, "Qwen/Qwen2.5-14B-Instruct"),
        (14, "Qwen/Qwen3-4B-Instruct-2507"),
        (7, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    ),
    "cpu": ((12, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),),
}
FLAGS = {"model": "", "url": "-url", "api_key_env": "-key-env"}
ROOM_TO_GROW = 3


@dataclass(frozen=True)
class Engaged:
    """A teacher or a judge, and its work in the first run."""

    spec: AskedModel
    requests: int
    """About as many."""

    @property
    def max_requests(self) -> int:
        return 100 * math.ceil(ROOM_TO_GROW * self.requests / 100)

    def as_json(self) -> dict[str, object]:
        url = self.spec.url and bare(self.spec.url)
        return {"model": self.spec.model, "url": url, "requests": self.requests}

    def summary(self) -> str:
        where = f"at {bare(self.spec.url)}" if self.spec.url else "on this machine"
        return f"{self.spec.model} {where}, about {self.requests:,} requests"

    def sending(self, what: str, field: str) -> list[str]:
        if not self.spec.url:
            return []
        return [
            f"A run sends {what} to {bare(self.spec.url)}, and stops before it makes more than "
            f"{self.max_requests:,} requests. With {field}.price, `xtrain plan` gives the cost."
        ]


def largest_for(device: Device) -> str | None:
    """The best that this machine can run itself."""
    memory = (device.memory_bytes or 0) / GIB
    return next((name for need, name in TEACHERS[device_class(device)] if memory >= need), None)


def how_to_name(role: str) -> str:
    return f"--{role} MODEL and, for an endpoint, --{role}-url URL --{role}-key-env VARIABLE"


def asked_model(role: str, model: str | None, url: str | None, key: str | None) -> AskedModel:
    """`role` is `teacher` or `judge`, as the options begin."""
    if not model or is_url(model):
        raise UsageError(f"Name the {role}'s model, with {how_to_name(role)}.")
    if key and not url:
        raise UsageError(f"--{role}-key-env is for an endpoint. Give its --{role}-url.")
    is_local = "/" in model or ":" in model or Path(model).expanduser().is_dir()
    if not (url or is_local):
        raise UsageError(
            f"--{role} {model} is no folder, OWNER/NAME on the Hub or release:RECIPE. If an "
            f"endpoint serves it, add --{role}-url."
        )
    try:
        return AskedModel(model=model, url=url, api_key_env=key)
    except ValidationError as error:
        first = error.errors()[0]  # Without its input, which may be a key.
        flag = FLAGS[str(first["loc"][0])] if first["loc"] else "-url"
        cause = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"--{role}{flag}: {cause}.") from None
