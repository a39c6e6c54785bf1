"""The application: its routes, and every failure in the one shape that the clients know."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from xtrain_dagster.apps.api import dataset_routes, job_routes
from xtrain_dagster.apps.api.body import HEALTH, JsonBody
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.errors import UsageError, as_expected, is_disk_full
from xtrain_dagster.base.record import Record
from xtrain_dagster.base.version import VERSION
from xtrain_dagster.guard.middleware import Guarded, error_reply
from xtrain_dagster.guard.rules import Guard

PROBLEMS_SHOWN = 8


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
