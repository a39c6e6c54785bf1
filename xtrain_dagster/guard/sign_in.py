"""A browser's sign-in: a form takes the secret, and gives a cookie that only the UI accepts."""

import base64
import hmac
import html
import os
import re
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import parse_qsl

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from xtrain_dagster.guard.rules import Guard

SIGN_IN = "/sign-in"
SESSION_SECONDS = 7 * 24 * 3600
MOST_FORM_BYTES = 1 << 16
OWN_PATH = re.compile(rb"/(?![/\\])[!-~]*")
"""A browser reads //name and /\\name as another site."""
PAGE = """<!doctype html>
<html lang="en">
<title>Sign in to xtrain</title>
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<body style="font: 1rem system-ui; max-width: 24rem; margin: 20vh auto">
<h1>xtrain</h1>
<form method="post" action="{action}">
<p><label for="token">The server's XTRAIN_API_TOKEN</label>
<p><input id="token" name="token" type="password" size="32" required autofocus>
<input name="next" type="hidden" value="{target}">
<button>Sign in</button>
<p role="alert">{problem}
</form>
"""
PAGE_HEADERS = {
    "www-authenticate": "Bearer",
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; "
    "form-action 'self'; frame-ancestors 'none'",
}


def form(target: bytes, problem: str = "") -> Response:
    """The browser goes on to `target` once it has signed in."""
    page = PAGE.format(action=SIGN_IN, target=html.escape(_own(target)), problem=problem)
    return HTMLResponse(page, HTTPStatus.UNAUTHORIZED, PAGE_HEADERS)


async def sign_in(request: Request, guard: Guard) -> Response:
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(body := body + chunk) > MOST_FORM_BYTES:
                return form(b"/", "That is too long.")
    pairs = parse_qsl(body.decode("latin-1"), encoding="latin-1")
    fields = {name: value.encode("latin-1") for name, value in pairs}
    target = fields.get("next", b"/")
    if guard.secret is None or not guard.is_secret(fields.get("token", b"").strip()):
        return form(target, "That is not the token.")
    response = RedirectResponse(_own(target), HTTPStatus.SEE_OTHER)
    response.set_cookie(
        _cookie_name(guard.secret),
        _cipher(guard.secret).encrypt(b"").decode(),
        max_age=SESSION_SECONDS,
        secure=request.headers.get("origin", "").startswith("https://"),
        httponly=True,
        samesite="lax",
    )
    return response


def is_signed_in(connection: HTTPConnection, secret: str) -> bool:
    cookie = connection.cookies.get(_cookie_name(secret), "")
    try:
        _cipher(secret).decrypt(cookie.encode(), ttl=SESSION_SECONDS)
    except InvalidToken:
        return False
    return True


def _own(target: bytes) -> str:
    return target.decode().removesuffix("?") if OWN_PATH.fullmatch(target) else "/"


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_derived(secret, b"cookie key")))


def _cookie_name(secret: str) -> str:
    """A host's ports share their cookies, so each UI needs a name of its own."""
    return f"xtrain-{_derived(secret, b'cookie name').hex()[:6]}"


def _derived(secret: str, purpose: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), purpose, "sha256")
