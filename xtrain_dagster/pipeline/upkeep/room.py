"""Whether the disk can hold what a run is about to make."""

import errno
import shutil
from pathlib import Path

from xtrain_dagster.base.errors import TransientError, as_expected
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.config import read_config
from xtrain_dagster.stages.train.memory import shape_of

HALF, SINGLE = 2, 4
HISTORY_BYTES = 4 << 20
"""For one run's database in Dagster, and for the journals of those that all runs share."""


def least_bytes(invocation: Invocation) -> int | None:
    """A floor, so that no run which would fit is refused. None for an unfamiliar model."""
    if (shape := shape_of(read_config(invocation.base_model()))) is None:
        return None
    recipe, weights = invocation.recipe, shape.layer_weights + shape.embedding_weights
    served = weights // 2 if recipe.quantize.enabled else weights * HALF
    # Training all weights saves a resumable state with a float32 copy, and then the checkpoint.
    return served if recipe.train.adapter else weights * (SINGLE + HALF)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


def require_history_room(home: Home) -> None:
    if free_bytes(home.dagster) < HISTORY_BYTES:
        raise as_expected(OSError(errno.ENOSPC, "no room for Dagster's records"))


def require_room(invocation: Invocation) -> None:
    needed, free = least_bytes(invocation), free_bytes(invocation.home.store)
    if needed and needed > free:
        raise TransientError(
            f"This run needs at least {file_size_text(needed)} in {invocation.home.store}, which "
            f"has {file_size_text(free)} free. Free some space, for example with xtrain gc."
        )
