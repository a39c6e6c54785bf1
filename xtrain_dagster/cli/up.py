"""`xtrain up`."""

from typing import Annotated

import typer

from xtrain_dagster.cli import api as options
from xtrain_dagster.cli.options import Host
from xtrain_dagster.cli.output import say
from xtrain_dagster.errors import UsageError


def up(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The UI's port.")] = 3000,
    host: Host = "127.0.0.1",
    api: Annotated[bool, typer.Option("--api", help="Serve the job API too.")] = False,
    api_port: options.ApiPort = options.PORT,
    api_host: options.ApiHost = "127.0.0.1",
    allow_root: options.Roots = None,
    allow_host: options.Hosts = None,
    assignments: options.Defaults = None,
    max_body_mb: options.MaxBody = options.MAX_BODY_MB,
    max_download_mb: options.MaxDownload = options.MAX_DOWNLOAD_MB,
    max_queue: options.MaxQueue = options.MAX_QUEUE,
) -> None:
    """Start the Dagster UI, schedules and sensors.

    Example: xtrain up --port 3001
    """
    from xtrain_dagster.home import Home, recipes_folder
    from xtrain_dagster.launching.ui import serve_ui

    if not api:
        for option in context.command.params:
            source = context.get_parameter_source(option.name or "")
            if option.name not in ("port", "host") and source and source.name == "COMMANDLINE":
                raise UsageError(f"{option.opts[0]} is for the job API. Add --api.")
        serve_ui(Home.from_environment(), recipes_folder(), host, port, say)
        return
    from xtrain_dagster.api.server import serving
    from xtrain_dagster.ports import require_free_port

    limits = max_body_mb, max_download_mb, max_queue
    settings = options.api_settings(allow_root, allow_host, assignments, *limits)
    require_free_port(api_host, api_port, "--api-port")
    with serving(settings, api_host, api_port, say, dequeue=False) as check:
        serve_ui(settings.home, recipes_folder(), host, port, say, check)
