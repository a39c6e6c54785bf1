"""Which addresses a server may listen on, and which requests it answers."""

import ipaddress
import os
import secrets
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.guard.variables import read_secret


@dataclass(frozen=True)
class Refusal:
    status: HTTPStatus
    reason: str

    @property
    def headers(self) -> dict[str, str]:
        return {"www-authenticate": "Bearer"} if self.status == HTTPStatus.UNAUTHORIZED else {}


@dataclass(frozen=True)
class Guard:
    variable: str
    secret: str | None = field(default=None, repr=False)
    on_loopback: bool = True
    behind_proxy: bool = False
    """The operator's word that only a proxy reaches the port, and that it checks who calls."""

    @classmethod
    def for_port(
        cls,
        variable: str,
        host: str,
        *,
        behind_proxy: bool,
        flag: str = "--behind-proxy",
        charges: bool = False,
    ) -> "Guard":
        """A port that `charges` may listen anywhere, but then answers on its paid routes alone."""
        guard = cls(variable, read_secret(variable), is_loopback(host), behind_proxy)
        if not (guard.secret or guard.on_loopback or behind_proxy or charges):
            raise UsageError(
                f"On {host or 'every address'}, anyone who can reach this machine could use the "
                f"server. Set {variable} to a long secret, such as the output of `openssl rand "
                f"-hex 32`, or pass {flag} if a proxy in front checks who calls."
            )
        return guard

    def is_secret(self, given: bytes) -> bool:
        return self.secret is not None and secrets.compare_digest(given, os.fsencode(self.secret))

    def refusal(
        self, headers: Headers, *, signed_in: bool = False, harmless: bool = False
    ) -> Refusal | None:
        """None for a request to answer. A `harmless` one may come from another site's link."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # A browser adds a cookie to another page's requests by itself, but never this header.
        if scheme.lower() == "bearer" and self.is_secret(given.strip().encode("latin-1")):
            return None
        if is_cross_origin(headers) and not harmless:
            return Refusal(
                HTTPStatus.FORBIDDEN,
                "This server does not answer web pages of another origin. A proxy in front must "
                "pass on the browser's Host header, or set X-Forwarded-Host.",
            )
        if self.secret:
            reason = f"Send the server's {self.variable}, as `Authorization: Bearer SECRET`."
            return None if signed_in else Refusal(HTTPStatus.UNAUTHORIZED, reason)
        # Any site can point a name of its own at loopback, and is then of the same origin.
        if self.behind_proxy or (self.on_loopback and _names_loopback(headers)):
            return None
        return Refusal(
            HTTPStatus.FORBIDDEN,
            f"Without {self.variable}, this is answered only on loopback, at localhost or "
            "127.0.0.1. Set that variable, or start the server with --behind-proxy.",
        )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_cross_origin(headers: Headers) -> bool:
    """Whether a browser sent this for a page from elsewhere. Another port is elsewhere too."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # That header is left out of websockets, and of plain HTTP beyond loopback.
    if (origin := headers.get("origin")) is None:
        return False
    forwarded = headers.get("x-forwarded-host", "").partition(",")[0]
    own = {host.strip().lower() for host in (headers.get("host"), forwarded) if host}
    return origin.partition("://")[2].lower() not in own


def _names_loopback(headers: Headers) -> bool:
    try:
        return is_loopback(urlsplit(f"//{headers.get('host', 'localhost')}").hostname or "")
    except ValueError:
        return False
