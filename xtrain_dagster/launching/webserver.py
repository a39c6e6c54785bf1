"""Dagster's UI behind the guard. `dagster-webserver` takes no middleware, so it is served here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster_webserver import cli
from dagster_webserver.app import create_app_from_workspace_process_context

from xtrain_dagster.guard.pages import GuardedPages
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.launching.servers import listening

LOCATION = "xtrain"
PROBE = "/server_info"
LIVE_DATA_MILLISECONDS = 2000


@dataclass(frozen=True)
class Webserver:
    check: Callable[[], None]
    """Raises once it has died."""
    reload: Callable[[], None]
    """Has the code server load the recipes again."""


@contextmanager
def webserver(
    instance: dg.DagsterInstance, workspace: Path, host: str, port: int, guard: Guard
) -> Iterator[Webserver]:
    instance.optimize_for_webserver(
        cli.DEFAULT_DB_STATEMENT_TIMEOUT, cli.DEFAULT_POOL_RECYCLE, cli.DEFAULT_POOL_MAX_OVERFLOW
    )
    target = WorkspaceFileTarget([str(workspace)])
    with WorkspaceProcessContext(instance, target, version=dg.__version__) as context:
        app = create_app_from_workspace_process_context(context, "", LIVE_DATA_MILLISECONDS)
        with listening(GuardedPages(app, guard, (PROBE,)), host, port, "The UI") as check:
            yield Webserver(check, lambda: context.reload_code_location(LOCATION))
