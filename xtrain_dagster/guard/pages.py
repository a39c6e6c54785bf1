"""The guard in front of the UI, which browsers sign in to."""

from http import HTTPStatus

from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xtrain_dagster.guard.middleware import Guarded, refused
from xtrain_dagster.guard.rules import Refusal, is_cross_origin
from xtrain_dagster.guard.sign_in import SIGN_IN, form, is_signed_in, sign_in

QUERY_IN_URL = Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "Send GraphQL in the body of a POST.")


class GuardedPages(Guarded):
    async def answer(self, scope: Scope, receive: Receive) -> ASGIApp:
        connection, method = HTTPConnection(scope), scope.get("method")
        headers, secret = connection.headers, self.guard.secret
        # Dagster runs a mutation from a GET too, and a link or an image need not say its origin.
        if method != "POST" and scope["path"].startswith("/graphql") and scope["query_string"]:
            return refused(scope, QUERY_IN_URL)
        if secret and (method, scope["path"]) == ("POST", SIGN_IN) and not is_cross_origin(headers):
            return await sign_in(Request(scope, receive), self.guard)
        # An alert's link opens the UI from another site.
        is_visit = method == "GET" and headers.get("sec-fetch-dest") == "document"
        signed_in = secret is not None and is_signed_in(connection, secret)
        refusal = self.guard.refusal(headers, signed_in=signed_in, harmless=is_visit)
        if refusal is None:
            return self._unframed
        wants_page = method == "GET" and "text/html" in headers.get("accept", "")
        if refusal.status == HTTPStatus.UNAUTHORIZED and wants_page:
            return form(scope["raw_path"] + b"?" + scope["query_string"])
        return refused(scope, refusal)

    async def _unframed(self, scope: Scope, receive: Receive, send: Send) -> None:
        """In another page's frame, the operator could be led to click Materialize."""

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message.get("headers", ()), (b"x-frame-options", b"SAMEORIGIN")]
                message = {**message, "headers": headers}
            await send(message)

        await self.app(scope, receive, marked)
