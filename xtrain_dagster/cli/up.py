"""`xtrain up`."""

from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import require_free_port
from xtrain_dagster.cli import api as options
from xtrain_dagster.cli.options import BehindProxy
from xtrain_dagster.cli.output import say
from xtrain_dagster.guard.variables import API_TOKEN

UI_OPTIONS = ("port", "host", "behind_proxy", "ui_only")


def up(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The UI's port.")] = 3000,
    host: Annotated[
        str, typer.Option(help="The UI's address. Any but loopback needs XTRAIN_API_TOKEN.")
    ] = "127.0.0.1",
    behind_proxy: BehindProxy = False,
    ui_only: Annotated[
        bool, typer.Option("--ui-only", help="On Kubernetes, where the daemon has its own pod.")
    ] = False,
    api: Annotated[bool, typer.Option("--api", help="Serve the job API too.")] = False,
    api_port: options.ApiPort = options.PORT,
    api_host: options.ApiHost = "127.0.0.1",
    api_behind_proxy: Annotated[
        bool, typer.Option("--api-behind-proxy", help="As --behind-proxy, for the job API.")
    ] = False,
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
    from xtrain_dagster.guard.rules import Guard
    from xtrain_dagster.launching.ui import Ui, only_one_up

    if api and ui_only:
        raise UsageError("Give --api or --ui-only, not both.")
    if not api:
        _refuse_api_options(context)
    home = Home.from_environment()
    guard = Guard.for_port(API_TOKEN, host, behind_proxy=behind_proxy)
    ui = Ui(home, host, port, guard, say)
    if ui_only:
        ui.run_alone()
        return
    if not api:
        with only_one_up(home):
            ui.run()
        return
    from xtrain_dagster.apps.api.server import serving

    api_guard = Guard.for_port(
        API_TOKEN, api_host, behind_proxy=api_behind_proxy, flag="--api-behind-proxy"
    )
    limits = max_body_mb, max_download_mb, max_queue
    settings = options.api_settings(allow_root, allow_host, assignments, *limits)
    with only_one_up(home):
        require_free_port(api_host, api_port, "--api-port")
        with serving(settings, api_host, api_port, api_guard, say, with_daemon=False) as check:
            ui.run(check)


def _refuse_api_options(context: typer.Context) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in UI_OPTIONS and source and source.name == "COMMANDLINE":
            raise UsageError(f"{option.opts[0]} is for the job API. Add --api.")
