"""Public ports in this process that capture, before one stand-in for the model's server."""

from contextlib import ExitStack, contextmanager

import openai

from tests.apps.serving.public_port import Engine, Odds, public_port, release_with
from tests.waiting import wait_for
from xtrain_dagster.apps.serving.capture.settings import RecipeWatch
from xtrain_dagster.apps.serving.capture.writer import CaptureWriter
from xtrain_dagster.base.home import Home
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.recipe.redact import KINDS
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.feedback import FeedbackLog

MAIL, CARD = "ada.king@gmail.com", "4111 1111 1111 1111"
REDACTED = {"redaction": Redaction(kinds=tuple(sorted(KINDS)))}
TOOL = {"type": "function", "function": {"name": "weigh", "parameters": {"type": "object"}}}


class Ports:
    def __init__(self, stack, bench, first_release):
        self.stack, self.bench, self.first_release = stack, bench, first_release
        self.engine, self.odds, self.said = stack.enter_context(Engine()), Odds(), []
        self.home = Home.from_environment()
        self.captures, self.log = Captures(self.home, "tiny"), FeedbackLog(self.home, "tiny")
        self.recipe()

    def recipe(self, **changes):
        """As in `data__redact=True`."""
        fields = {name.replace("__", "."): value for name, value in changes.items()}
        return self.bench.recipe({"serve.capture": True} | fields)

    def open(self, engine="vllm", release=None, terms=None, key=None, **answering):
        self.writer = CaptureWriter(RecipeWatch("tiny", self.home), self.said.append)
        self.writer.start()
        self.stack.callback(self.writer.stop)
        release = release or release_with(self.first_release, **answering)
        port = public_port(release, engine, self.engine.address, self.odds, terms, self.writer, key)
        return self.stack.enter_context(port)

    def captured(self, requests):
        """All, oldest first, once the last port that was opened has written that many requests."""
        wait_for(lambda: self.writer.tally.kept >= requests, 20)
        return [*self.captures.newest_first()][::-1]

    def entries(self):
        return [entry for _, entry in self.log.entries()]

    def traffic(self):
        return b"".join(path.read_bytes() for path in self.home.traffic.glob("*/*.*"))


@contextmanager
def capturing(bench, first_release):
    with ExitStack() as stack:
        yield (ports := Ports(stack, bench, first_release))
    assert ports.engine.complaints == []


def ask(client, text="big red apple", **more):
    messages = more.pop("messages", [{"role": "user", "content": text}])
    return client.chat.completions.create(model="any", messages=messages, **more)


def tell(client, reply_id, **fields):
    return client.post("/feedback", body={"id": reply_id, **fields}, cast_to=object)


def refusal(client, reply_id, **fields):
    try:
        tell(client, reply_id, **fields)
    except openai.APIStatusError as error:
        return error.status_code, error.code, error.body["message"]
    raise AssertionError(f"{fields} was acknowledged")


def health(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)


def says(content, reason="stop", **more):
    choice = {"index": 0, "message": {"content": content, **more}, "finish_reason": reason}
    return 200, {"choices": [choice]}
