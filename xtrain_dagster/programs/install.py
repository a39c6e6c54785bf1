"""Making a program's environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable
from fnmatch import fnmatch
from importlib.machinery import PathFinder
from importlib.metadata import distributions, version
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from xtrain_dagster.base.device import torch_build
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.programs.places import INSTALLED, Installed, Place, folder_of, read_installed
from xtrain_dagster.programs.shared_torch import link_torch, requirements_of
from xtrain_dagster.programs.table import Program


def install(program: Program, log: Callable[[str], None], *, force: bool = False) -> Place:
    place = Place.installed(program.name, program.image)
    sources = (*program.packages, *program.beside, f"torch=={version('torch')}")
    installed = Installed(wanted=(program.image,) if program.image else sources, image=place.image)

    def fill(folder: Path) -> None:
        log(f"Installing {program.name}. That takes a minute or more.")
        if program.image:
            run_step(["docker", "pull", program.image], place)
        else:
            _make_environment(program, place, folder)

    replace_folder(program.name, installed, fill, force=force)
    return place


def replace_folder(
    name: str, installed: Installed, fill: Callable[[Path], None], *, force: bool = False
) -> None:
    """One that is up to date is left alone, and a failure keeps the one there was."""
    folder = folder_of(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{name}.lock")):
        if read_installed(folder) == installed and not force:
            return
        # An environment holds its own path, so it is made in place and the old one is renamed.
        old, begun = (folder.with_name(f".{name}.{state}") for state in ("old", "begun"))
        if read_installed(folder):
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        elif begun.exists():
            shutil.rmtree(folder, ignore_errors=True)
        elif folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} was not made by xtrain. Move it, or set XTRAIN_BACKENDS.")
        begun.touch()
        try:
            fill(folder)
            installed.write(folder / INSTALLED)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            if old.exists():
                old.rename(folder)
            raise
        finally:
            begun.unlink()
        shutil.rmtree(old, ignore_errors=True)


def pip_for(place: Place, action: str) -> list[str]:
    """xtrain's own pip, acting on that environment."""
    # Not importlib.util's: setuptools takes that to mean that pip is running, and breaks itself.
    if PathFinder.find_spec("pip") is None:
        raise UsageError(f"xtrain's Python has no pip. Add it: {sys.executable} -m ensurepip")
    pip = [sys.executable, "-m", "pip", "--python", place.python]
    return [*pip, action, "--quiet", "--disable-pip-version-check"]


def _make_environment(program: Program, place: Place, folder: Path) -> None:
    pip = [*pip_for(place, "install"), "--no-compile", "--no-warn-conflicts"]
    if python := _other_python(program):
        run_step([python, "-m", "venv", "--without-pip", str(folder)], place)
    else:
        venv.create(folder, symlinks=True)
    if program.is_server and torch_build():
        _install_server(program, pip, place)
        return
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    pins, constraints = link_torch(packages, Path(place.python)), folder / "constraints.txt"
    constraints.write_text("".join(f"{pin}\n" for pin in pins), encoding="utf-8")
    pip += ["--constraint", str(constraints)]
    run_step([*pip, "--no-deps", *program.packages], place)
    if needed := [*map(str, _requirements(program, packages)), *program.beside]:
        run_step([*pip, *needed], place)


def _other_python(program: Program) -> str | None:
    """The Python that the program's wheels need, where xtrain's own is not that one."""
    wanted = program.rocm_python if "hip" in torch_build() else None
    if wanted in (None, sysconfig.get_python_version()):
        return None
    if python := shutil.which(f"python{wanted}"):
        return python
    raise UsageError(
        f"{program.name}'s ROCm wheels are for Python {wanted} only, and xtrain runs on "
        f"{sysconfig.get_python_version()}. Put a python{wanted} on PATH, and run this again."
    )


def _requirements(program: Program, packages: Path) -> list[Requirement]:
    own = [canonicalize_name(Requirement(package).name) for package in program.packages]
    needed = [
        each
        for name in own
        for library in distributions(name=name, path=[str(packages)])
        for each in requirements_of(library)
        if not any(fnmatch(canonicalize_name(each.name), it) for it in (*own, *program.left_out))
    ]
    for each in needed:
        if each.name == "torch" and not each.specifier.contains(version("torch"), prereleases=True):
            raise UsageError(
                f"{program.packages[0]} needs torch{each.specifier}, and xtrain has "
                f"{version('torch')}. Give xtrain a torch in that range, or make the environment "
                "yourself: see xtrain backend list --help."
            )
    return needed


def _install_server(program: Program, pip: list[str], place: Place) -> None:
    if "hip" not in torch_build():
        run_step([*pip, *program.packages], place)
        return
    if program.rocm_index is None:
        raise UsageError(
            f"{program.name} has no ROCm wheels. Run xtrain in its ROCm image, where it is on "
            "PATH, or set serve.backend: vllm-rocm."
        )
    # With the build in the version, pip cannot fall back on PyPI's, which is for CUDA.
    wheel = f"{program.packages[0]}+{program.rocm_index.rpartition('/')[2]}"
    run_step([*pip, "--extra-index-url", program.rocm_index, wheel], place)


def run_step(command: list[str], place: Place) -> None:
    try:
        status = subprocess.run(command, stdout=2, env=place.environment()).returncode
    except FileNotFoundError:
        raise UsageError(f"{place.name} needs {command[0]}, which is not on PATH.") from None
    if status:
        raise StageError(f"Installing {place.name} failed, for the reason above.")
