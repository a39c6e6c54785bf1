"""Where a program is: in the environment that xtrain made, in one of the user's, or in an image."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.processes import last_line
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.programs.table import PROGRAMS

INSTALLED = "xtrain-backend.json"
IMAGE = "image:"
FOREIGN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
"""They would put xtrain's own libraries before the program's."""

_VERSIONS = (
    "import importlib.metadata as m, json, sys; "
    "print(json.dumps({n: d.version for n in sys.argv[1:] for d in m.distributions(name=n)}))"
)


class Installed(Stored):
    """Written last, so an environment without it is unfinished."""

    wanted: tuple[str, ...]
    """What it was made from. Another xtrain, or another torch, makes it again."""
    image: str | None = None


class Place(Record):
    name: str
    folder: Path | None = None
    image: str | None = None

    @classmethod
    def installed(cls, name: str, image: str | None) -> "Place":
        return cls(name=name, image=image, folder=None if image else folder_of(name))

    def __str__(self) -> str:
        return str(self.folder or f"{IMAGE}{self.image}")

    @property
    def python(self) -> str:
        return str(self.folder / "bin" / "python") if self.folder else "python3"

    def environment(self) -> dict[str, str]:
        """This process's, with the program's own `python` and `torchrun` first."""
        variables = {k: v for k, v in os.environ.items() if k not in FOREIGN_VARIABLES}
        first = [str(self.folder / "bin")] if self.folder else []
        return variables | {"PATH": os.pathsep.join([*first, os.environ.get("PATH", os.defpath)])}

    def versions(self) -> dict[str, str]:
        """Of the program and the libraries that matter to it, where they are installed."""
        names = (self.name, "torch", "transformers", "flash-attn", "bitsandbytes")
        docker = ["docker", "run", "--rm", "--network", "none", "--entrypoint", self.python]
        python = [*docker, self.image] if self.image else [self.python, "-I"]
        try:
            probe = subprocess.run(
                [*python, "-c", _VERSIONS, *names],
                capture_output=True,
                env=self.environment(),
                encoding="utf-8",
            )
            if not probe.returncode:
                return json.loads(last_line(probe.stdout))
            cause = last_line(probe.stderr)
        except (OSError, ValueError) as error:
            cause = str(error)
        raise UsageError(f"The Python of {self} does not run: {cause}")


def setting_of(name: str) -> str:
    return f"XTRAIN_BACKEND_{name.upper().replace('.', '_')}"


def folder_of(name: str) -> Path:
    """Where `xtrain backend install` puts it."""
    if shared := os.environ.get("XTRAIN_BACKENDS"):
        return Path(shared).expanduser().resolve() / name
    return Home.from_environment().root / "backends" / name


def read_installed(folder: Path) -> Installed | None:
    try:
        return Installed.read(folder / INSTALLED)
    except (OSError, ValueError):
        return None


def locate(name: str) -> Place | None:
    if chosen := os.environ.get(setting_of(name), "").strip():
        return _chosen(name, chosen)
    installed = read_installed(folder_of(name))
    return Place.installed(name, installed.image) if installed else None


def why_unusable(place: Place) -> str | None:
    """Starts no container, which would take seconds."""
    if place.folder is None:
        return None if shutil.which("docker") else f"{place} needs docker, which is not on PATH"
    if place.name == "primus":
        found = (place.folder / "bin" / "primus-cli").exists()
        return None if found else f"{place} has no primus-cli (PyPI's primus is another program)"
    try:
        return None if place.name in place.versions() else f"{place} does not have it"
    except UsageError as error:
        return str(error)


def _chosen(name: str, chosen: str) -> Place:
    image = chosen.removeprefix(IMAGE)
    if image != chosen and image[:1].isalnum() and not PROGRAMS[name].is_server:
        return Place(name=name, image=image)
    path = Path(chosen).expanduser().absolute()
    folder = path.parents[1] if path.parent.name == "bin" else path
    if not (folder / "bin" / "python").exists():
        other = "" if PROGRAMS[name].is_server else f", or {IMAGE}NAME"
        raise UsageError(
            f"{setting_of(name)}: {chosen} has no bin/python. Name a Python environment's "
            f"folder{other}."
        )
    return Place(name=name, folder=folder)
