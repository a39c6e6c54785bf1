"""Ports for the servers that xtrain starts."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from xtrain_dagster.base.errors import UsageError


def require_free_port(host: str, port: int, option: str = "--port") -> None:
    try:
        socket.create_server((host, port), family=_family(host)).close()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {option}."
        ) from None


def http_address(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def free_port() -> int:
    """A port that the system gives to no one else for a minute, while its server starts.

    The end that closes a connection first waits that long, and only those who name the port get it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        return server.getsockname()[1]


@contextmanager
def held_port(host: str, port: int) -> Iterator[None]:
    """Keeps the system from giving `port` away. Connections to it are refused meanwhile."""
    require_free_port(host, port)
    with socket.socket(_family(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        yield


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
