"""Running the API: the HTTP server in a thread, and the dispatcher in a process beside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xtrain_dagster.apps.api.app import build_app
from xtrain_dagster.apps.api.jobs import Jobs
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.ports import http_address, require_free_port
from xtrain_dagster.base.processes import python_module
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.launching.servers import listening, server_process


@contextmanager
def serving(
    settings: ApiSettings,
    host: str,
    port: int,
    guard: Guard,
    say: Callable[[str], None],
    *,
    with_daemon: bool,
) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once either half has died."""
    require_free_port(host, port)
    settings.home.make_private()
    try:
        Jobs(settings.home).root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot keep jobs in {settings.home.root}: {error.strerror}. Set XTRAIN_HOME to a "
            "folder that you can write."
        ) from None
    command = python_module("xtrain_dagster.apps.api.dispatcher", settings.model_dump_json())
    if with_daemon:
        command.append("--daemon")
    with (
        server_process(command, settings.home) as dispatcher,
        listening(build_app(settings, guard), host, port, "The job API") as check_server,
    ):

        def check() -> None:
            check_server()
            if dispatcher.poll() is not None:
                raise StageError("The job API has stopped. Its output is above.")

        say(f"The job API is at {http_address(host, port)}.")
        yield check
