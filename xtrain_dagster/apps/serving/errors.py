"""Why a request gets no answer, in the form of OpenAI's errors."""

import re
from http import HTTPStatus

from aiohttp import web

from xtrain_dagster.inference.process import Json

# Not a route, a URL or a JSON pointer.
LOCAL_PATH = re.compile(r"(?<![\w:/#.])/(?!v1/)[\w.+@-]+(?:/[\w.+@-]+)+")


class RequestError(Exception):
    def __init__(
        self, reason: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason, self.param, self.status, self.code = reason, param, status, code

    def as_json(self) -> Json:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return {
            "error": {
                "message": f"{self.param}: {self.reason}" if self.param else self.reason,
                "type": "server_error" if is_ours else "invalid_request_error",
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> web.Response:
        return web.json_response(self.as_json(), status=self.status)


def error_response(status: int, message: str) -> web.Response:
    return RequestError(message, status=status).response()


def server_failure(what: str) -> RequestError:
    return RequestError(f"The model's server failed: {what}", status=HTTPStatus.BAD_GATEWAY)


def engine_error(reply: object, status: int, folder: str) -> RequestError:
    """Each engine has a form of its own, and may quote the model's folder or its own source."""
    while isinstance(reply, dict) and (found := reply.keys() & {"error", "message", "detail"}):
        reply = reply["message" if "message" in found else found.pop()]
    return RequestError(LOCAL_PATH.sub("…", str(reply).replace(folder, "…")), status=status)
