"""The application: its routes, a request's body, and failures in the shape the clients know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xtrain_dagster.apps.api import dataset_routes, job_routes
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError, as_expected, is_disk_full
from xtrain_dagster.base.record import Record
from xtrain_dagster.base.version import VERSION
from xtrain_dagster.guard.middleware import Guarded, error_reply
from xtrain_dagster.guard.rules import Guard

PROBLEMS_SHOWN = 8
HEALTH = ("/health", "/v1/health")
SMALL_BODY_BYTES = 1 << 16


class Detail(Record):
    detail: str


class Error(Record):
    error: Detail


def build_app(settings: ApiSettings, guard: Guard) -> FastAPI:
    app = FastAPI(
        title="xtrain",
        summary="Fine-tuning jobs, in both dialects of Llama Stack's post-training API.",
        version=VERSION,
        docs_url=None,  # Those pages load their scripts from another site.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Error, "description": "Refused"}},
    )
    app.state.settings = settings
    app.include_router(job_routes.router)
    app.include_router(dataset_routes.router)
    for path in HEALTH:
        app.get(path)(health)
    for kind in (UsageError, RequestValidationError, HTTPException, OSError, Exception):
        app.add_exception_handler(kind, _reply_to)
    app.add_middleware(JsonBody, max_body_bytes=settings.max_body_bytes)
    app.add_middleware(Guarded, guard=guard, probes=HEALTH)  # The last one added is the first run.
    return app


async def health() -> dict[str, str]:
    return {"status": "OK"}


async def _reply_to(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, UsageError):
        return error_reply(400, str(error))
    if isinstance(error, RequestValidationError):
        return error_reply(400, " ".join(map(_problem, error.errors()[:PROBLEMS_SHOWN])))
    if isinstance(error, HTTPException):
        return error_reply(error.status_code, error.detail, error.headers)
    if isinstance(error, FileNotFoundError):
        return error_reply(400, "What this request names was deleted in the meantime.")
    if is_disk_full(error):
        return error_reply(507, str(as_expected(error)))
    if isinstance(error, OSError):
        return error_reply(503, f"The server cannot use its files: {error.strerror}.")
    return error_reply(500, "The server failed. Its output has the traceback.")


def _problem(detail: Mapping[str, Any]) -> str:
    """Without the value, which may be a whole data set."""
    place = ".".join(map(str, detail["loc"][1:])) or detail["loc"][0]
    return f"{place:.200}: {detail['msg'].removeprefix('Value error, '):.300}."


@dataclass
class JsonBody:
    """Reads a request's body before a route sees it: JSON, and not too large."""

    app: ASGIApp
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            body = await _read(Request(scope, receive), self.max_body_bytes)
        except ClientDisconnect:
            return None
        except HTTPException as error:
            return await error_reply(error.status_code, error.detail)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        # `curl -d` calls JSON a form. A browser's form does not get this far.
        headers = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        return await self.app({**scope, "headers": headers}, again, send)


async def _read(request: Request, limit: int) -> bytes:
    if request.scope["path"] in HEALTH:
        limit = min(limit, SMALL_BODY_BYTES)
    too_large = f"A request may hold {limit / 2**20:,.4g} MiB. Give a large data set by URL."
    if (size := request.headers.get("content-length", "")).isdecimal() and int(size) > limit:
        raise HTTPException(413, too_large)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise HTTPException(413, too_large)
    if len(content) > SMALL_BODY_BYTES:
        return await run_in_threadpool(_as_json, bytes(content))
    return _as_json(bytes(content)) if content else b""


def _as_json(content: bytes) -> bytes:
    """As UTF-8, and known to be JSON that can be stored and sent back."""
    try:
        body = decode(content).encode()
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    return body
