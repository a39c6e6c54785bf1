"""`xtrain backend install` and `xtrain backend list`."""

import os
from collections.abc import Iterable
from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import print_json, print_table, say
from xtrain_dagster.programs.table import PROGRAMS

app = typer.Typer(help="The environments of the other trainers and servers.", rich_markup_mode=None)

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help=f"{', '.join(PROGRAMS)}.")]
Again = Annotated[bool, typer.Option("--force", help="Make it again even if it is up to date.")]
COLUMNS = ("name", "status", "version", "torch", "place")


@app.command()
def install(names: Names, force: Again = False, as_json: Json = False) -> None:
    """Give each program an environment of its own, with this machine's torch.

    They go into XTRAIN_BACKENDS, by default XTRAIN_HOME/backends. Primus comes as an image.

    Example: xtrain backend install axolotl
    """
    from xtrain_dagster.base.device import torch_build
    from xtrain_dagster.programs import install as installing
    from xtrain_dagster.programs.places import setting_of

    names = [name.lower().removesuffix("-rocm") for name in names]
    if unknown := [name for name in names if name not in PROGRAMS]:
        raise UsageError(f"{unknown[0]} is none of {', '.join(PROGRAMS)}.")
    for name in names:
        installing.install(PROGRAMS[name], say, force=force)
        if os.environ.get(setting_of(name)):
            say(f"note: {setting_of(name)} is set, so runs use that and not this environment.")
        if PROGRAMS[name].is_server and not torch_build():
            say(f"note: {name} has no kernels for a CPU. Here xtrain serves with transformers.")
    _show(names, as_json=as_json)


@app.command("list")
def list_(as_json: Json = False) -> None:
    """Show which programs are installed, where, and with which torch.

    XTRAIN_BACKEND_AXOLOTL, and likewise for the others, names an environment of your own: its
    folder or, for a trainer, image:NAME.

    Example: xtrain backend list
    """
    _show(PROGRAMS, as_json=as_json)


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
