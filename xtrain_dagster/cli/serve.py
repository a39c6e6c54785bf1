"""`xtrain serve`."""

from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import BehindProxy, RecipeArgument
from xtrain_dagster.cli.output import say
from xtrain_dagster.cli.releases import ReleaseNumber, registry_of, release_folder
from xtrain_dagster.guard.variables import API_KEY


def serve(
    recipe: RecipeArgument,
    follow: Annotated[
        bool, typer.Option("--follow", help="Move to each new live release, dropping no request.")
    ] = False,
    release: ReleaseNumber = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The default is the release's serve.port.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs XTRAIN_API_KEY.")
    ] = "127.0.0.1",
    behind_proxy: BehindProxy = False,
    wait_minutes: Annotated[
        float, typer.Option(min=0, help="How long to wait for cards that are in use.")
    ] = 360,
) -> None:
    """Serve a release with OpenAI's API, once it answers as it did in its evaluation.

    Example: xtrain serve demo --follow
    """
    from xtrain_dagster.apps.serving.billing.terms import terms_for
    from xtrain_dagster.apps.serving.capture.settings import RecipeWatch
    from xtrain_dagster.apps.serving.model_server import why_not_own_server
    from xtrain_dagster.apps.serving.service import Service
    from xtrain_dagster.guard.rules import Guard
    from xtrain_dagster.programs.llama_cpp import require_llama_cpp
    from xtrain_dagster.releases.released import open_release
    from xtrain_dagster.runtime.detection import best_device
    from xtrain_dagster.runtime.pool import serving_on

    if follow and release is not None:
        raise UsageError("Give --follow or --release, not both.")
    home, folder = Home.from_environment(), release_folder(recipe, release)
    released, terms = open_release(folder), terms_for(recipe, folder, home)
    guard = Guard.for_port(API_KEY, host, behind_proxy=behind_proxy, charges=terms is not None)
    if released.weights.gguf:  # Before any wait for cards.
        require_llama_cpp(f"Serving {released.weights.name}, a GGUF file,")
    device, settings = best_device(), released.bundle.serve
    watch = RecipeWatch(recipe, home)
    service = Service(registry_of(recipe), device, home.logs, follow, say, watch, terms)
    count = 1 if why_not_own_server(released, device) else settings.tensor_parallel
    with serving_on(device, count, f"xtrain serve {released.listing.recipe}", wait_minutes, say):
        service.run(released, host, port or settings.port, guard)
