"""Dagster's UI, daemon and code server, kept in step with the recipes folder."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from starlette.types import ASGIApp

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.base.ports import http_address, require_free_port
from xtrain_dagster.guard.pages import GuardedPages
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.launching.daemon import CodeServer, replacing_queue_daemon, stopped
from xtrain_dagster.launching.instance import dagster_home, open_instance
from xtrain_dagster.launching.servers import interrupt_on_signals, listening, until_interrupted
from xtrain_dagster.recipe.catalog import recipe_paths
from xtrain_dagster.resources.dagster_private import webserver_app
from xtrain_dagster.runtime.k8s.settings import on_cluster

POLL_SECONDS = 1
PROBE = "/server_info"


@contextmanager
def only_one_up(home: Home) -> Iterator[None]:
    """A second daemon would tick every schedule twice."""
    if on_cluster():
        raise UsageError(
            "This cluster already runs the UI and the daemon. Forward the port of "
            "service/xtrain-webserver."
        )
    open_instance(home).dispose()
    try:
        held = FileLock(home.locks / "up.lock").acquire(blocking=False)
    except TimeoutError:
        address = home.ui_address
        where = f", at {address.read_text('utf-8')}" if address.exists() else ""
        raise UsageError(
            f"xtrain up is already running on {home.root}{where}. Use that one, stop it, or set "
            "XTRAIN_HOME to another folder."
        ) from None
    with held:
        yield


@dataclass(frozen=True)
class Ui:
    home: Home
    host: str
    port: int
    guard: Guard
    say: Callable[[str], None]

    def run(self, check: Callable[[], None] = lambda: None) -> None:
        """Until interrupted, or until `check` raises. Call it within `only_one_up`."""
        home, recipes = self.home, recipes_folder()
        require_free_port(self.host, self.port)
        name = socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host
        write_atomically(home.ui_address, http_address(name, self.port))
        loaded = _file_versions(recipes)
        with ExitStack() as stack, until_interrupted(self.say):
            instance = stack.enter_context(open_instance(home))
            stack.enter_context(replacing_queue_daemon(instance, home))
            code = stack.enter_context(CodeServer(instance, home, "defs"))
            code.start()
            daemon = stack.enter_context(code.daemon())
            stack.callback(code.ask_to_stop)  # Runs save while the daemon winds down.
            app, reload = stack.enter_context(webserver_app(instance, code.workspace))
            check_ui = stack.enter_context(self._serving(app))
            while daemon.poll() is None:
                time.sleep(POLL_SECONDS)
                check()
                check_ui()
                if not code.is_up():
                    self.say("Dagster's code server has stopped. Starting it again.")
                    code.start()
                if (versions := _file_versions(recipes)) != loaded:
                    reload()
                    loaded = versions
                    self.say(f"Reloaded the recipes in {recipes}.")
            raise stopped(daemon)

    def run_alone(self) -> None:
        """On a cluster, where the daemon and the code server have pods of their own."""
        if not on_cluster():
            raise UsageError("--ui-only is for the pod that the manifests of xtrain k8s start.")
        require_free_port(self.host, self.port)
        interrupt_on_signals()
        with (
            until_interrupted(self.say),
            open_instance(self.home) as instance,
            webserver_app(instance, dagster_home(self.home) / "workspace.yaml") as (app, _),
            self._serving(app) as check_ui,
        ):
            while True:
                time.sleep(POLL_SECONDS)
                check_ui()

    @contextmanager
    def _serving(self, app: ASGIApp) -> Iterator[Callable[[], None]]:
        """Serve the UI behind the guard. Gives a function that raises once it has died."""
        guarded = GuardedPages(app, self.guard, (PROBE,))
        with listening(guarded, self.host, self.port, "The UI") as check:
            sign_in = f" Sign in with {self.guard.variable}." if self.guard.secret else ""
            address = http_address(self.host, self.port)
            self.say(f"The UI is at {address}.{sign_in} Press Ctrl-C to stop.")
            yield check


def _file_versions(recipes: Path) -> dict[Path, tuple[int, int]]:
    versions = {}
    for path in recipe_paths(recipes):
        with suppress(OSError):  # An editor may be replacing it.
            versions[path] = (path.stat().st_ctime_ns, path.stat().st_size)
    return versions
