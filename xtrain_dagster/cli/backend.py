"""`xtrain backend install` and `xtrain backend list`."""

import os
from collections.abc import Iterable
from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import print_json, print_table, say
from xtrain_dagster.programs.table import LLAMA_CPP, PROGRAMS

app = typer.Typer(help="The environments of the other trainers and servers.", rich_markup_mode=None)

NAMES = (*PROGRAMS, LLAMA_CPP)
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help=f"{', '.join(NAMES)}.")]
Again = Annotated[bool, typer.Option("--force", help="Make it again even if it is up to date.")]
COLUMNS = ("name", "status", "version", "torch", "place")


@app.command()
def install(names: Names, force: Again = False, as_json: Json = False) -> None:
    """Give each program an environment of its own, with this machine's torch.

    They go into XTRAIN_BACKENDS, by default XTRAIN_HOME/backends. Primus comes as an image,
    and llama.cpp is compiled for this machine, unless a usable one is on PATH.

    Example: xtrain backend install axolotl
    """
    from xtrain_dagster.base.device import torch_build
    from xtrain_dagster.programs import install as installing
    from xtrain_dagster.programs.llama_cpp_build import install_llama_cpp
    from xtrain_dagster.programs.places import setting_of
    from xtrain_dagster.runtime.detection import best_device

    names = [name.lower().removesuffix("-rocm") for name in names]
    if unknown := [name for name in names if name not in NAMES]:
        raise UsageError(f"{unknown[0]} is none of {', '.join(NAMES)}.")
    for name in names:
        if name == LLAMA_CPP:
            install_llama_cpp(best_device(), say, force=force)
        else:
            installing.install(PROGRAMS[name], say, force=force)
        if os.environ.get(setting_of(name)):
            say(f"note: {setting_of(name)} is set, so runs use that and not this environment.")
        if name in PROGRAMS and PROGRAMS[name].is_server and not torch_build():
            say(f"note: {name} has no kernels for a CPU. Here llama.cpp is the fast server.")
    _show(names, as_json=as_json)


@app.command("list")
def list_(as_json: Json = False) -> None:
    """Show which programs are installed, where, and with which torch.

    XTRAIN_BACKEND_AXOLOTL, and likewise for the others, names an environment of your own: its
    folder or, for a trainer, image:NAME.

    Example: xtrain backend list
    """
    _show(NAMES, as_json=as_json)


def _show(names: Iterable[str], *, as_json: bool) -> None:
    rows = [dict.fromkeys(COLUMNS) | {"name": name} | _describe(name) for name in names]
    if as_json:
        print_json({"backends": rows})
        return
    print_table(COLUMNS, ([row[column] or "" for column in COLUMNS] for row in rows))
    for row in rows:
        if row["status"] == "broken":
            say(f"{row['name']}: {row['problem']}")


def _describe(name: str) -> dict[str, str | None]:
    from xtrain_dagster.programs.places import locate, why_unusable

    if name == LLAMA_CPP:
        return _describe_llama_cpp()
    try:
        place = locate(name)
    except UsageError as error:
        return {"status": "broken", "problem": str(error)}
    if place is None:
        return {"status": "not installed"}
    if problem := why_unusable(place):
        return {"status": "broken", "place": str(place), "problem": problem}
    versions = place.versions() if place.folder else {}
    found = {"version": versions.get(name), "torch": versions.get("torch")}
    return {"status": "ready", "place": str(place), **found}


def _describe_llama_cpp() -> dict[str, str | None]:
    from xtrain_dagster.programs.llama_cpp import is_present, require_llama_cpp

    if not is_present():
        return {"status": "not installed"}
    try:
        found = require_llama_cpp("A GGUF scheme", converts=True)
    except UsageError as error:
        return {"status": "broken", "problem": str(error)}
    return {"status": "ready", "version": found.version, "place": str(found.server.parent)}
