"""The guard's answers, in front of applications that say yes to everything."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as AiohttpClient
from aiohttp.test_utils import TestServer as AiohttpServer
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocket, WebSocketDisconnect

from xtrain_dagster.apps.serving.front import ROUTES, Front
from xtrain_dagster.guard.middleware import Guarded
from xtrain_dagster.guard.pages import GuardedPages
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_KEY, API_TOKEN

OWN, OTHER = "http://127.0.0.1:3000", "http://127.0.0.1:4000"
SECRET = "s3cret + é"
BEARER = {"authorization": f"Bearer {SECRET}".encode()}
LOCAL, KEYED = Guard(API_TOKEN), Guard(API_TOKEN, SECRET, on_loopback=False)
PROXIED = Guard(API_TOKEN, on_loopback=False, behind_proxy=True)
LINK = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document", "accept": "text/html"}


async def yes(scope, receive, send):
    if scope["type"] == "http":
        return await PlainTextResponse("yes")(scope, receive, send)
    await (socket := WebSocket(scope, receive, send)).accept()
    await socket.send_text("yes")
    return await socket.close()


class YesFront(Front):
    async def health(self, _):
        return web.Response(text="yes")

    models = forward = health


def ui(guard):
    return TestClient(GuardedPages(yes, guard, ("/probe",)), OWN, follow_redirects=False)


def ask_ui(guard, headers):
    return ui(guard).post("/graphql", headers=headers).status_code


def ask_api(guard, headers):
    return TestClient(Guarded(yes, guard, ()), OWN).post("/jobs", headers=headers).status_code


def ask_model(guard, headers, path=ROUTES[0], paid=None):
    text = {k: v.decode() if isinstance(v, bytes) else v for k, v in headers.items()}

    async def ask():
        async with AiohttpClient(AiohttpServer(YesFront(None, paid).application(guard))) as c:
            method = "POST" if path in ROUTES else "GET"
            reply = await c.request(method, path, headers={"host": "127.0.0.1:3000", **text})
            return reply.status

    return asyncio.run(ask())


def opens_socket(client, origin):
    try:
        url = "ws://127.0.0.1:3000/graphql"
        with client.websocket_connect(url, headers={"origin": origin}) as socket:
            return socket.receive_text() == "yes"
    except WebSocketDisconnect:
        return False


@pytest.mark.parametrize("ask", [ask_ui, ask_api, ask_model])
@pytest.mark.parametrize(
    ("guard", "headers", "status"),
    [
        (LOCAL, {}, 200),
        (LOCAL, {"host": "LOCALHOST:9"}, 200),
        (LOCAL, {"host": "[::1]:3000"}, 200),
        (LOCAL, {"authorization": "Bearer unused"}, 200),
        (LOCAL, {"origin": OWN}, 200),
        (LOCAL, {"origin": OTHER}, 403),
        (LOCAL, {"origin": "null"}, 403),
        (LOCAL, {"origin": ""}, 403),
        (LOCAL, {"sec-fetch-site": "same-site"}, 403),
        (LOCAL, LINK, 403),
        (LOCAL, {"host": "page.test:3000", "origin": "http://page.test:3000"}, 403),
        (LOCAL, {"host": "localhost.page.test"}, 403),
        (LOCAL, {"host": "page.test", "x-forwarded-host": "localhost"}, 403),
        (KEYED, {}, 401),
        (KEYED, {"authorization": "Bearer s3cret"}, 401),
        (KEYED, {"authorization": "Bearer"}, 401),
        (KEYED, BEARER | {"host": "trainer.test"}, 200),
        (PROXIED, {"host": "ui.test", "origin": "https://ui.test"}, 200),
        (PROXIED, {"x-forwarded-host": "ui.test", "origin": "https://ui.test"}, 200),
        (PROXIED, {"host": "ui.test", "origin": "https://page.test"}, 403),
    ],
)
def test_every_port_gives_the_same_answer(ask, guard, headers, status):
    assert ask(guard, headers) == status


@pytest.mark.parametrize(("secret", "refused"), [(None, 403), (SECRET, 401)])
def test_billing_excuses_only_the_paid_routes(secret, refused):
    guard, paid = Guard(API_KEY, secret, on_loopback=False), SimpleNamespace()
    for path in ROUTES:
        assert (ask_model(guard, {}, path, paid), ask_model(guard, {}, path)) == (200, refused)
    assert ask_model(guard, {}, "/v1/models", paid) == refused
    assert ask_model(guard, {}, "/health", paid) == 200


def test_a_link_opens_the_ui_and_can_change_nothing():
    client = ui(LOCAL)
    page = client.get("/runs?tab=all", headers=LINK)
    assert (page.text, page.headers["x-frame-options"]) == ("yes", "SAMEORIGIN")
    assert client.get("/runs", headers=LINK | {"sec-fetch-dest": "iframe"}).status_code == 403
    for headers in (LINK, {}):
        assert client.get("/graphql?query=mutation{x}", headers=headers).status_code == 405
    assert (opens_socket(client, OWN), opens_socket(client, OTHER)) == (True, False)


def test_a_sign_in_opens_the_ui_to_its_own_pages_for_a_week(monkeypatch):
    client = ui(KEYED)
    page = client.get("/runs/1?a=b&c", headers=LINK)
    assert (page.status_code, 'value="/runs/1?a=b&amp;c"' in page.text) == (401, True)
    assert client.get("/probe").text == "yes"
    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert client.post("/sign-in", data={"token": SECRET, "x": "y" * 70_000}).status_code == 401
    form = {"token": SECRET, "next": "/runs/1?a=b&c"}
    assert client.post("/sign-in", data=form, headers={"origin": OTHER}).status_code == 403
    assert (dict(client.cookies), opens_socket(client, OWN)) == ({}, False)

    reply = client.post("/sign-in", data=form, headers={"origin": OWN})
    assert (reply.status_code, reply.headers["location"]) == (303, "/runs/1?a=b&c")
    assert "HttpOnly" in reply.headers["set-cookie"]
    assert client.post("/graphql", headers={"origin": OWN}).text == "yes"
    assert client.post("/graphql", headers={"origin": OTHER}).status_code == 403
    assert (opens_socket(client, OWN), opens_socket(client, OTHER)) == (True, False)

    ((name, value),) = client.cookies.items()
    cookie, now = {"cookie": f"{name}={value}"}, time.time()
    assert (ask_ui(KEYED, cookie), ask_api(KEYED, cookie)) == (200, 401)
    assert ask_ui(KEYED, {"authorization": f"Bearer {value}"}) == 401
    assert ask_ui(KEYED, {"cookie": f"{name}=é".encode()}) == 401
    assert ask_ui(Guard(API_TOKEN, "a new token"), cookie) == 401
    monkeypatch.setattr(time, "time", lambda: now + 8 * 24 * 3600)
    assert ask_ui(KEYED, cookie) == 401


@pytest.mark.parametrize(
    "target", ["//page.test", "/\\page.test", "/\t/page.test", "http://a.test"]
)
def test_a_sign_in_never_leads_to_another_site(target):
    reply = ui(KEYED).post("/sign-in", data={"token": SECRET, "next": target})
    assert reply.headers["location"] == "/"
