"""`xtrain up`, in a process of its own."""

import signal
import subprocess
from contextlib import suppress

import dagster as dg
import psutil

from tests.product import XTRAIN
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.releases.registry import Registry


class Up:
    def __init__(self, folder, *options):
        self.options = options
        self.log, self.port, self.process = folder / "up.log", free_port(), None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self.log.open("w") as output:
            command = [*XTRAIN, "up", *self.options, "--port", str(self.port)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        wait_for(
            lambda: "The UI is at" in self.log.read_text() or self.process.poll() is not None, 300
        )
        assert self.process.poll() is None, self.log.read_text()

    def stop(self, number=signal.SIGTERM):
        """Whatever the signal, nothing that it started may stay."""
        family = descendants(self.process.pid) if self.process.poll() is None else []
        self.process.send_signal(number)
        self.process.wait()
        try:
            wait_for(lambda: all(has_ended(each.pid) for each in family), seconds=90)
        finally:
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def descendants(pid):
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def listening_ports(pid):
    """Every TCP port of a process and of all that it started."""
    ports = set()
    for each in [psutil.Process(pid), *descendants(pid)]:
        with suppress(psutil.NoSuchProcess):
            ports |= {c.laddr.port for c in each.net_connections() if c.status == "LISTEN"}
    return ports


def workers_under(pid):
    """The forks of a fork server, and not the server."""
    servers = []
    for each in descendants(pid):
        with suppress(psutil.NoSuchProcess):
            if "xtrain_dagster.runtime.fork_server" in each.cmdline():
                servers.append((each, each.ppid()))
    return [each for each, parent in servers if parent in {server.pid for server, _ in servers}]


def live(recipe="tiny"):
    return Registry(Home.from_environment().releases / recipe).live_number()


def runs(**filters):
    with open_instance(Home.from_environment()) as instance:
        return instance.get_runs(dg.RunsFilter(**filters))
