"""`xtrain api`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import BehindProxy
from xtrain_dagster.cli.output import say
from xtrain_dagster.guard.variables import API_TOKEN

if TYPE_CHECKING:
    from xtrain_dagster.apps.api.settings import ApiSettings

PORT = 8321
MAX_BODY_MB, MAX_DOWNLOAD_MB, MAX_QUEUE = 32, 1024, 100

ApiPort = Annotated[int, typer.Option(min=1, max=65535, help="The API's port.")]
ApiHost = Annotated[
    str, typer.Option(help="The API's address. Any but loopback needs XTRAIN_API_TOKEN.")
]
Roots = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER", envvar="XTRAIN_API_ROOTS", help="Let jobs read data and models under it."
    ),
]
Hosts = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST[:PORT]", envvar="XTRAIN_API_HOSTS", help="Let jobs contact it."),
]
Defaults = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="a.b=value", help="A recipe field for every job of the API."),
]
MaxBody = Annotated[int, typer.Option(min=1, help="The largest request, in MiB.")]
MaxDownload = Annotated[int, typer.Option(min=1, help="The largest data set to fetch, in MiB.")]
MaxQueue = Annotated[int, typer.Option(min=1, help="The most jobs that have not ended.")]
Daemon = Annotated[
    bool, typer.Option(help="Launch queued runs whenever no Dagster daemon is there to do it.")
]


def api(
    port: ApiPort = PORT,
    host: ApiHost = "127.0.0.1",
    behind_proxy: BehindProxy = False,
    allow_root: Roots = None,
    allow_host: Hosts = None,
    assignments: Defaults = None,
    max_body_mb: MaxBody = MAX_BODY_MB,
    max_download_mb: MaxDownload = MAX_DOWNLOAD_MB,
    max_queue: MaxQueue = MAX_QUEUE,
    daemon: Daemon = True,
) -> None:
    """Take fine-tuning jobs over HTTP, as Llama Stack's clients send them, and run them.

    Example: xtrain api --allow-root ./data --allow-host huggingface.co
    """
    from xtrain_dagster.apps.api.server import serving
    from xtrain_dagster.guard.rules import Guard
    from xtrain_dagster.launching.servers import until_interrupted
    from xtrain_dagster.runtime.k8s.settings import on_cluster

    guard = Guard.for_port(API_TOKEN, host, behind_proxy=behind_proxy)
    with_daemon = daemon and not on_cluster()
    limits = max_body_mb, max_download_mb, max_queue
    settings = api_settings(allow_root, allow_host, assignments, *limits)
    with (
        serving(settings, host, port, guard, say, with_daemon=with_daemon) as check,
        until_interrupted(say),
    ):
        while True:
            time.sleep(1)
            check()


def api_settings(
    roots: list[Path] | None,
    hosts: list[str] | None,
    assignments: list[str] | None,
    max_body_mb: int,
    max_download_mb: int,
    max_queue: int,
) -> "ApiSettings":
    from xtrain_dagster.apps.api.guards import allowed_host, allowed_root
    from xtrain_dagster.apps.api.recipes import check_defaults
    from xtrain_dagster.apps.api.settings import ApiSettings
    from xtrain_dagster.recipe.overrides import parse_assignments

    check_defaults(defaults := parse_assignments(assignments or []))
    return ApiSettings(
        home=Home.from_environment(),
        roots=tuple(map(allowed_root, roots or [])),
        hosts=tuple(allowed_host(h) for given in hosts or [] for h in given.split(",") if h),
        defaults=defaults,
        max_body_bytes=max_body_mb << 20,
        max_download_bytes=max_download_mb << 20,
        max_queue=max_queue,
    )
