"""An OpenAI-compatible endpoint on loopback, whose replies a test scripts."""

import json
import random
import sys
import threading
from collections import Counter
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


@dataclass
class Raw:
    """A 200 with this body: bytes, or JSON. The connection closes `missing` bytes early."""

    body: object
    missing: int = 0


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
        self.server.heads.append(f"{self.path}\n{self.headers}")
        reply = self.server.script(body)
        if reply is DROP:
            self.close_connection = True
        elif isinstance(reply, Status):
            self.answer(reply.code, {"error": {"message": reply.message}}, reply.headers)
        elif isinstance(reply, Raw):
            self.close_connection = bool(reply.missing)
            self.answer(200, reply.body, missing=reply.missing)
        else:
            self.answer(200, completion(body, reply if isinstance(reply, Said) else Said(reply)))

    def answer(self, status, content, headers=None, missing=0):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data) + missing))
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

    def handle_error(self, request, client_address):
        """A client that was killed is no news."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def faulty(script, share, seed=0):
    """The script, but that a share of each prompt's requests meet one fault or another."""
    faults = [
        Status(429),
        Status(500),
        Status(503, headers={"Retry-After": "0"}),
        DROP,
        Said("cut", "length"),
        Said(""),
        Raw(b'{"choices": [{"mess', missing=50),
        Raw(b"<html>Bad gateway</html>"),
        Raw({"choices": []}),
        Raw({"error": {"code": 502, "message": "The provider went away"}}),
    ]
    tries = Counter()

    def reply(body):
        prompt = prompt_of(body)
        tries[prompt] += 1
        chance = random.Random(f"{seed} {prompt} {tries[prompt]}")
        return chance.choice(faults) if chance.random() < share else script(body)

    return reply


@contextmanager
def endpoint(script):
    """`script` takes a request's body, and returns a text, `Said`, `Status`, `Raw` or `DROP`."""
    with Endpoint(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.keys, server.heads = script, [], [], []
        server.section = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "scripted"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
