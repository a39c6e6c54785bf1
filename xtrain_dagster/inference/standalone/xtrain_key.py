"""ASGI middleware that has a model's server ask for its key on every route but /health.

vLLM's own --api-key leaves routes such as /invocations open.
"""

import os
import secrets
from typing import Any

VARIABLE = "XTRAIN_ENGINE_KEY"


class RequireKey:
    def __init__(self, app: Any) -> None:
        self.app, self.expected = app, os.fsencode(f"Bearer {os.environ[VARIABLE].strip()}")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"").strip()
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b"Send the key as a bearer token."})
