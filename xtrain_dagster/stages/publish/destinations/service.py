"""What the destinations with a plain HTTP interface share."""

import os
from abc import abstractmethod
from typing import Any, ClassVar
from urllib.parse import urlsplit

import httpx2

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing, Publisher
from xtrain_dagster.stages.publish.wire import SendError, call, json_object, require_url


class HttpPublisher(Publisher):
    section: ClassVar[str]
    """Its section of `publish`, which has an `api_url` and an `api_key_env`."""
    server_variable: ClassVar[str]
    """While `api_url` is the default, this variable may put the route on another server."""

    @property
    def address(self) -> str:
        settings = getattr(self.recipe.publish, self.section)
        server = os.environ.get(self.server_variable, "").strip()
        if server and settings.api_url == type(settings)().api_url:
            return server.rstrip("/") + urlsplit(settings.api_url).path
        return settings.api_url

    @property
    def key_variable(self) -> str | None:
        return getattr(self.recipe.publish, self.section).api_key_env

    def check(self) -> None:
        require_url(self.address, f"publish.{self.section}.api_url")
        self.headers()

    def headers(self) -> dict[str, str]:
        if not self.key_variable:
            return {}
        return {"Authorization": f"Bearer {self.credential(self.key_variable, 'a key')}"}

    def post(self, outgoing: Outgoing, body: object) -> dict[str, Any]:
        headers = self.headers() | {"Idempotency-Key": self.fingerprint(outgoing)}
        return json_object(call("POST", self.address, self.timeout, json=body, headers=headers))


class Directory(HttpPublisher):
    """A service that keeps one record for each POST, so that a repeat would make a second."""

    @abstractmethod
    def request(self, outgoing: Outgoing) -> dict[str, Any]: ...

    def arrived(self, answer: dict[str, Any]) -> Arrived:
        return Arrived(answer)

    def run_id(self, outgoing: Outgoing) -> str:
        return f"{self.recipe.meta.run_name}-{outgoing.release.number}"

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        return self.arrived(self.post(outgoing, self.request(outgoing)))

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent | None:
        """No such route is documented, so only an answer that leaves no doubt is believed."""
        if not doubtful:
            return None
        body = self.request(outgoing)
        url = str(httpx2.URL(self.address).copy_merge_params({"run_id": body["run_id"]}))
        try:
            answer = call("GET", url, self.timeout, headers=self.headers()).json()
        except SendError as error:
            if error.transient:
                raise
            return None
        except ValueError:
            return None
        if (records := _records(answer)) is None:
            return None
        for record in records:
            if body.items() <= record.items():
                return self.arrived(record)
        # A record of another run shows that it ignored the question, and may have more pages.
        is_other_version = [
            record.get("run_id") == body["run_id"] and body.keys() <= record.keys()
            for record in records
        ]
        return Absent() if all(is_other_version) else None


def _records(answer: object) -> list[dict[str, Any]] | None:
    """A list of objects, bare or as the one list in an object."""
    values = [*answer.values()] if isinstance(answer, dict) else [answer]
    lists = [each for each in values if isinstance(each, list)]
    is_plain = len(lists) == 1 and all(isinstance(record, dict) for record in lists[0])
    return lists[0] if is_plain else None
