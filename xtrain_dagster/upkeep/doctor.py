"""Checks of the machine and of each recipe that need no training."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Literal

from xtrain_dagster.automation.alerts import address_problem, undelivered
from xtrain_dagster.data.watch import source_stamp
from xtrain_dagster.errors import as_expected
from xtrain_dagster.home import Home
from xtrain_dagster.pipeline.graph import PACKAGES, stage_named
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.record import Record
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.upkeep.room import free_bytes, nearest_existing, require_room

EXTRAS = {
    "quantize": "quark",
    "qlora": "bitsandbytes",
    "billing": "x402",
    "k8s": "dagster_k8s",
    "s3": "s3fs",
    "tensorboard": "tensorboard",
    "mlflow": "mlflow",
    "wandb": "wandb",
}
LOW_DISK_BYTES = 5e9


class Finding(Record):
    subject: str
    level: Literal["ok", "warning", "problem"]
    detail: str


def check_machine(home: Home) -> Iterator[Finding]:
    nearest, free = nearest_existing(home.root), free_bytes(home.store)
    if not os.access(nearest, os.W_OK):
        yield Finding(subject="disk", level="problem", detail=f"{nearest} cannot be written.")
    else:
        detail = f"{free / 1e9:.1f} GB free for {home.root}"
        yield Finding(
            subject="disk", level="warning" if free < LOW_DISK_BYTES else "ok", detail=detail
        )
    have = [extra for extra, module in EXTRAS.items() if find_spec(module)]
    lack = [extra for extra in EXTRAS if extra not in have]
    detail = f"installed: {', '.join(have) or 'none'}; not installed: {', '.join(lack) or 'none'}"
    yield Finding(subject="extras", level="ok", detail=detail)
    if count := undelivered(home):
        yield Finding(subject="alerts", level="warning", detail=f"{count} not delivered yet")


def check_recipe(launch: Launch, check_device: Callable[[], None]) -> Iterator[Finding]:
    """Asks every question that a run asks before it reads data, and goes on past each refusal."""
    name, recipe = launch.file.name, launch.recipe
    stages = [stage_named(each) for each in PACKAGES if each != "source_rows"]
    checks: list[Callable[[], object]] = [
        check_device,
        partial(source_stamp, launch.file),
        *(partial(stage.pin, launch) for stage in stages if not stage.skip(recipe)),
        partial(require_room, launch),
        Registry(launch.home.releases / name).snapshot,
    ]
    problems = []
    for check in checks:
        try:
            check()
        except Exception as error:
            problems.append(str(as_expected(error)))
    for field in ("webhook_env", "heartbeat_env"):
        variable = getattr(recipe.automation, field)
        if variable and (problem := address_problem(variable)):
            problems.append(f"automation.{field}: {problem}.")
    for problem in dict.fromkeys(problems):
        yield Finding(subject=name, level="problem", detail=problem)
    if not problems:
        yield Finding(subject=name, level="ok", detail=f"ready to run on {launch.device.name}")
