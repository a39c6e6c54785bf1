"""Checks of the machine and of each recipe that need no training."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Literal

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError, as_expected
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.base.requirements import missing_compiler
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.pipeline.automation.alerts import address_problem, unsent
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.upkeep.room import free_bytes, nearest_existing, require_room
from xtrain_dagster.recipe.inputs import asked_models
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.resources.site import gpu_resource
from xtrain_dagster.runtime.detection import best_of
from xtrain_dagster.stages.asking.pins import pin_asked
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_stamp
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.watch import source_stamp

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
Level = Literal["ok", "warning", "problem"]


class Diagnosis(Record):
    subject: str
    level: Level
    detail: str


def check_machine(home: Home) -> Iterator[Diagnosis]:
    nearest, free = nearest_existing(home.root), free_bytes(home.store)
    if not os.access(nearest, os.W_OK):
        yield Diagnosis(subject="disk", level="problem", detail=f"{nearest} cannot be written.")
    else:
        level: Level = "warning" if free < LOW_DISK_BYTES else "ok"
        detail = f"{file_size_text(free)} free for {home.root}"
        yield Diagnosis(subject="disk", level=level, detail=detail)
    have = [extra for extra, module in EXTRAS.items() if find_spec(module)]
    lack = [extra for extra in EXTRAS if extra not in have]
    detail = f"installed: {', '.join(have) or 'none'}; not installed: {', '.join(lack) or 'none'}"
    yield Diagnosis(subject="extras", level="ok", detail=detail)
    cards = best_of(gpu_resource().cards())
    if cards and cards[0].device.torch_name == "cuda":
        for detail in _missing_software(cards[0].device):
            yield Diagnosis(subject="GPU software", level="warning", detail=detail)
    if count := len(unsent(home)):
        yield Diagnosis(subject="alerts", level="warning", detail=f"{count} not delivered yet")


def _missing_software(device: Device) -> Iterator[str]:
    """What a machine with a GPU can do without, and at what cost."""
    try:
        if find_program("vllm") is None:
            yield (
                "vLLM is not installed, so scoring and GRPO's sampling use transformers, which is "
                "slower. Run: xtrain backend install vllm"
            )
    except UsageError as error:
        yield str(error)
    if find_spec("liger_kernel") is None:
        yield (
            "Liger is not installed, so training does without its kernels. "
            "Run: pip install --no-deps liger-kernel"
        )
    if compiler := missing_compiler(device.kind):
        yield f"The schemes quark_mxfp4 and gptq_rocm need {compiler}, which is not there."


def check_recipe(invocation: Invocation, check_device: Callable[[], None]) -> Iterator[Diagnosis]:
    """Makes every check that a run makes before it reads data, and reports all that fail."""
    name, recipe = invocation.file.name, invocation.recipe
    stages = [stage for stage in STAGES if stage is not SOURCE_ROWS]
    checks: list[Callable[[], object]] = [
        check_device,
        partial(source_stamp, invocation.file),
        partial(feedback_stamp, invocation.file, invocation.home),
        *(partial(stage.pin, invocation) for stage in stages if not stage.skip(recipe)),
        *(partial(_check_key, invocation, *each) for each in asked_models(recipe).items()),
        partial(require_room, invocation),
        invocation.registry.snapshot,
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
        yield Diagnosis(subject=name, level="problem", detail=problem)
    if not problems:
        yield Diagnosis(
            subject=name, level="ok", detail=f"ready to run on {invocation.device.name}"
        )


def _check_key(invocation: Invocation, field: str, spec: AskedModel) -> None:
    """The endpoint itself is not contacted."""
    pin_asked(invocation, spec, field).read_key()
