"""`xtrain k8s`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.options import Json, SomeRecipes, open_catalog
from xtrain_dagster.cli.output import print_json, print_lines, say_each

if TYPE_CHECKING:
    from xtrain_dagster.recipe.load import RecipeFile


def k8s(
    image: Annotated[str, typer.Option(help="Built from one of the Dockerfiles in docker/.")],
    recipes: SomeRecipes = None,
    overlay: Annotated[
        Literal["cpu", "mi300x", "mi300x-8"], typer.Option(help="What the nodes have.")
    ] = "cpu",
    namespace: Annotated[str, typer.Option(help="It is created, for xtrain alone.")] = "xtrain",
    existing_namespace: Annotated[
        bool, typer.Option("--existing-namespace", help="Neither create nor label the namespace.")
    ] = False,
    storage_class: Annotated[
        str | None, typer.Option(help="For the shared volume. It must offer ReadWriteMany.")
    ] = None,
    pull_secret: Annotated[
        str | None, typer.Option(help="The Secret that lets the cluster pull the image.")
    ] = None,
    gpu_group: Annotated[
        list[int] | None,
        typer.Option(min=0, max=2**31 - 1, help="The group id that owns /dev/kfd on the nodes."),
    ] = None,
    queue: Annotated[str | None, typer.Option(help="The Kueue queue of workers' Jobs.")] = None,
    url: Annotated[str | None, typer.Option(help="The UI's address, for links in alerts.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write or update.")] = Path("xtrain-k8s"),
    as_json: Json = False,
) -> None:
    """Write the Kubernetes manifests for an image, a namespace and recipes.

    It contacts no cluster. Run it again after a change: your patches and the secrets are kept.

    Example: xtrain k8s demo --image example.com/team/xtrain:1.0 --overlay mi300x
    """
    from xtrain_dagster.apps.kubernetes.inputs import find_uploads
    from xtrain_dagster.apps.kubernetes.install import Install, misfits
    from xtrain_dagster.apps.kubernetes.render import render

    install = Install(
        image=image,
        namespace=namespace,
        overlay=overlay,
        existing_namespace=existing_namespace,
        storage_class=storage_class,
        pull_secret=pull_secret,
        gpu_groups=tuple(gpu_group or ()),
        queue=queue,
        url=url,
    )
    files, out = _recipe_files(recipes), out.expanduser()
    uploads, notices = find_uploads(files)
    notices += misfits(install, files)
    if not files:
        notices.append("There are no recipes, so only the job API will have work to give.")
    render(install, files, uploads, out)
    folder = out.absolute() if str(out).startswith("-") else out  # kubectl would see an option.
    steps = [["kubectl", "apply", "-k", str(folder)]]
    if uploads:
        steps.append(["bash", str(folder / "generated" / "upload.sh")])
    steps.append(["kubectl", "-n", namespace, "port-forward", "service/xtrain-webserver", "3000"])
    commands, names = [*map(shlex.join, steps)], [file.name for file in files]
    if as_json:
        facts = {"folder": str(out.absolute()), "namespace": namespace, "overlay": overlay}
        copied = [str(upload.folder / upload.name) for upload in uploads]
        lists = {"recipes": names, "uploads": copied, "notices": notices, "commands": commands}
        print_json({"ok": True, **facts, **lists})
        return
    say_each("note", notices)
    print_lines(
        f"Wrote {out}, with the overlay {overlay} and: {', '.join(names) or 'no recipe'}.",
        f"Keep {out / 'secrets'}: it holds the database's password.",
        "Sign in to the UI with the XTRAIN_API_TOKEN in its api.env. Next:\n",
        *(f"  {command}" for command in commands),
    )


def _recipe_files(recipes: list[str] | None) -> "list[RecipeFile]":
    from xtrain_dagster.recipe.catalog import BrokenRecipe, require_unreserved

    files: dict[str, RecipeFile] = {}
    for file in open_catalog(recipes):
        if isinstance(file, BrokenRecipe):
            raise UsageError(file.error)
        require_unreserved(file.name, file.path)
        if (other := files.setdefault(file.name, file)).path != file.path:
            raise UsageError(
                f"{other.path} and {file.path} would both be called {file.name}. Rename one."
            )
    return [*files.values()]
