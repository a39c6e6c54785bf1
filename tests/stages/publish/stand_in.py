"""A strict server on loopback that can be made to fail in each way that a real one does."""

import json
import select
import socket
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class StandIn:
    """Subclasses give `answer(request)`: a status, a body, and perhaps headers.

    `faults[text]` holds what befalls the next requests that have `text` in "METHOD /path". One
    that ends in " after" befalls a request once it has been carried out.
    """

    key = None

    def __init__(self):
        self.requests, self.complaints, self.faults = [], [], defaultdict(list)
        self.quiet_until, self.kill, self.lock = 0, None, threading.Lock()
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                stand_in.handle(self)

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond  # noqa: N815

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def handle(self, request):
        url = urlsplit(request.path)
        request.route, request.query = f"{request.command} {url.path}", dict(parse_qsl(url.query))
        request.body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        with self.lock:
            self.requests.append(request.route)
            if time.monotonic() < self.quiet_until:
                self.complaints.append(f"{request.route} did not honour Retry-After")
            queue = next((q for text, q in self.faults.items() if q and text in request.route), [])
            fault, _, after = (queue.pop(0) if queue else "").partition(" ")
            reply = self._answer(request) if after or not fault else None
        if fault == "429":
            self.quiet_until, reply = time.monotonic() + 1, (429, b"<p>Slow", {"Retry-After": 1})
        elif fault.isdecimal():
            reply = int(fault), {"error": f"for {request.headers['Authorization']} {request.path}"}
        elif fault:
            if fault == "kill":
                self.kill()
            if fault in ("stall", "kill"):
                select.select([request.connection], [], [], 120)  # until the client hangs up
            with suppress(OSError):
                request.connection.shutdown(socket.SHUT_RDWR)
            return
        _reply(request, *reply)

    def _answer(self, request):
        if self.needs_key(request) and request.headers["Authorization"] != f"Bearer {self.key}":
            return 401, {"code": "auth_required"}
        try:
            return self.answer(request)
        except (AssertionError, KeyError, ValueError) as error:
            self.complaints.append(f"{request.route}: {error!r}")
            return 422, {"error": repr(error)}

    def needs_key(self, request):
        return bool(self.key)


def json_body(request, **types):
    """With exactly these fields, of these types."""
    assert request.headers["Content-Type"] == "application/json"
    body = json.loads(request.body)
    assert {name: type(value) for name, value in body.items()} == types, body
    return body


def _reply(request, status, body, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    request.send_response(status)
    for name, value in {"Content-Length": len(content), **(headers or {})}.items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(b"" if request.command == "HEAD" else content)
