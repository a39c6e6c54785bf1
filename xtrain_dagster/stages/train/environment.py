"""The variables, threads and priority of the processes that train."""

import ctypes
import os
import sys

from xtrain_dagster.base.device import Device, usable_cores
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.train import MI_SERIES_ENV
from xtrain_dagster.stages.train.devices import world_size

ARCH_VARIABLES = {
    "gfx942": set(MI_SERIES_ENV),
    "gfx950": {"NVTE_CK_USES_BWD_V3", "HIP_FORCE_DEV_KERNARG"},
}
"""The defaults of `train.env` that each architecture has a use for."""
VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def worker_environment(recipe: Recipe, device: Device) -> dict[str, str]:
    """What to set before torch loads."""
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if device.kind == "cpu":
        variables |= dict.fromkeys(THREAD_VARIABLES, str(cpu_threads(recipe)))
        throttle = recipe.train.cpu_throttle
        if "omp_proc_bind" in throttle.model_fields_set or "OMP_PROC_BIND" not in os.environ:
            bound = {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
            variables |= bound if throttle.omp_proc_bind else {"OMP_PROC_BIND": "false"}
    own = {} if recipe.train.env == MI_SERIES_ENV else recipe.train.env
    # With its own choice of cards, a worker would leave the ones that were leased for it.
    own = {name: value for name, value in own.items() if name not in VISIBILITY}
    return variables | _for_architecture(recipe, device) | own


def _for_architecture(recipe: Recipe, device: Device) -> dict[str, str]:
    if device.kind != "rocm" or device.arch is None:
        return {}
    useful = ARCH_VARIABLES.get(device.arch, set())
    if world_size(recipe, device) == 1:
        useful = useful - {"NCCL_MIN_NCHANNELS"}
    defaults = {name: value for name, value in MI_SERIES_ENV.items() if name in useful}
    defaults = {name: value for name, value in defaults.items() if name not in os.environ}
    return defaults | {"PYTORCH_ROCM_ARCH": device.arch}


def cpu_threads(recipe: Recipe) -> int:
    """Ask before OpenMP starts: a thread that it has bound sees only its own core."""
    throttle = recipe.train.cpu_throttle
    inherited = None if "percent" in throttle.model_fields_set else os.getenv("OMP_NUM_THREADS")
    asked = recipe.train.env.get("OMP_NUM_THREADS", inherited) or ""
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return max(1, usable_cores() * throttle.percent // 100)


def prepare_process(invocation: Invocation) -> None:
    """What a worker does before it loads the model."""
    train = invocation.recipe.train
    if invocation.device.kind == "cpu":
        apply_nice_level(train.cpu_throttle.nice_level)
    # Torch's own place for compiled code is the temporary folder, which a new container lacks.
    compiled = str(invocation.store.cache_folder("compiled"))
    os.environ[COMPILE_CACHE] = train.env.get(COMPILE_CACHE, compiled)


def check_nice_level(level: int) -> None:
    """Only trying tells whether a process may raise its priority, so try and put it back."""
    current = os.getpriority(os.PRIO_PROCESS, 0)
    if level >= min(0, current):
        return
    try:
        os.setpriority(os.PRIO_PROCESS, 0, level)
    except PermissionError:
        raise UsageError(
            f"train.cpu_throttle.nice_level: this user may not raise a priority to {level}. "
            "Use 0 or more, or grant CAP_SYS_NICE."
        ) from None
    os.setpriority(os.PRIO_PROCESS, 0, current)


def apply_nice_level(level: int) -> None:
    """Call it before any thread starts: on Linux each has its own niceness."""
    if level < 0 or level > max(0, os.getpriority(os.PRIO_PROCESS, 0)):
        os.setpriority(os.PRIO_PROCESS, 0, level)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which must then zero them for every step."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(M_MMAP_THRESHOLD, 2**30)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
