"""Running a program in an image, with the work folder, the leased cards and no network."""

import os
from collections.abc import Iterable
from pathlib import Path

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.stages.train.backends.inside.orders import BASE
from xtrain_dagster.stages.train.backends.task import TrainingTask
from xtrain_dagster.stages.train.environment import VISIBILITY

IN_CONTAINER = Path("/xtrain")
ROCM_DEVICES = (Path("/dev/kfd"), Path("/dev/dri"))


def in_container(command: list[str], task: TrainingTask, variables: Iterable[str]) -> list[str]:
    """Variables go by name, so that their values are on no command line."""
    assert task.place.image is not None
    run = ["docker", "run", "--rm", "--init", "--name", _name(task), "--network", "none"]
    run += ["--ipc", "host", "--user", f"{os.getuid()}:{os.getgid()}"]
    run += ["--workdir", str(IN_CONTAINER), "--mount", _bind(task.work, IN_CONTAINER)]
    run += ["--env", f"HOME={IN_CONTAINER}", "--env", "USER=xtrain"]
    for folder in sorted(_outside_folders(task.work)):
        run += ["--mount", f"{_bind(folder, folder)},readonly"]
    for name in dict.fromkeys([*variables, *VISIBILITY]):
        run += ["--env", name]
    if task.device.kind == "cuda":
        run += ["--gpus", "all"]
    if task.device.kind == "rocm":
        nodes = [node for path in ROCM_DEVICES if path.exists() for node in (path, *path.glob("*"))]
        groups = sorted({node.stat().st_gid for node in nodes} - {0})
        run += [f"--device={path}" for path in ROCM_DEVICES]
        run += [f"--group-add={group}" for group in groups]
    return [*run, "--entrypoint", command[0], task.place.image, *command[1:]]


def removal(task: TrainingTask) -> list[str]:
    """A container outlives a client that is killed."""
    return ["docker", "rm", "--force", _name(task)]


def _outside_folders(work: Path) -> set[Path]:
    """Where the work folder's links lead."""
    targets = {path.readlink() for path in work.iterdir() if path.is_symlink()}
    # The Hub's cache is itself made of links.
    blobs = {path.resolve().parent for path in (work / BASE).iterdir() if path.is_symlink()}
    return {*blobs, *filter(Path.is_absolute, targets)}


def _name(task: TrainingTask) -> str:
    return f"xtrain-{hash_value(str(task.work))[:16]}"


def _bind(source: Path, target: Path) -> str:
    """Docker reads it as one row of CSV."""
    fields = ("type=bind", f"source={source}", f"target={target}")
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)
