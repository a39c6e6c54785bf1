"""An OpenAI-compatible endpoint on loopback, whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Said:
    content: str | None = None
    finish_reason: str = "stop"
    refusal: str | None = None


@dataclass
class Status:
    code: int
    message: str = "no"
    headers: dict = field(default_factory=dict)


DROP = object()
"""The connection is closed with no reply."""


def prompt_of(body):
    return body["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.script(body)
        if reply is DROP:
            self.close_connection = True
        elif isinstance(reply, Status):
            self.answer(reply.code, {"error": {"message": reply.message}}, reply.headers)
        else:
            self.answer(200, completion(body, reply if isinstance(reply, Said) else Said(reply)))

    def answer(self, status, content, headers=None):
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def completion(body, said):
    """A word counts as a token."""
    asked = sum(len((turn.get("content") or "").split()) for turn in body["messages"])
    written = len((said.content or "").split())
    message = {"role": "assistant", "content": said.content, "refusal": said.refusal}
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": said.finish_reason}],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
        },
    }


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def endpoint(script):
    """`script` takes a request's body, and returns a text, a `Said`, a `Status` or `DROP`."""
    with Endpoint(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.keys = script, [], []
        server.section = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "scripted"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
