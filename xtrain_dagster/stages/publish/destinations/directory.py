"""A service that keeps one record for each POST, so that a repeat would make a second."""

from abc import abstractmethod
from typing import Any

import httpx2

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.delivery import Delivery
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Parcel, Publisher
from xtrain_dagster.stages.publish.wire import SendError, call, json_object


class Directory(Publisher):
    @property
    @abstractmethod
    def key_variable(self) -> str | None: ...

    @abstractmethod
    def request(self, parcel: Parcel) -> dict[str, Any]: ...

    def arrived(self, answer: dict[str, Any]) -> Arrived:
        return Arrived(answer)

    def run_id(self, parcel: Parcel) -> str:
        return f"{self.recipe.meta.run_name}-{parcel.release.number}"

    def send(self, parcel: Parcel, reporter: Reporter) -> Arrived:
        headers = self.bearer(self.key_variable) | {"Idempotency-Key": self.fingerprint(parcel)}
        body = self.request(parcel)
        response = call("POST", self.address, self.timeout, json=body, headers=headers)
        return self.arrived(json_object(response))

    def look(self, parcel: Parcel, doubtful: Delivery | None) -> Arrived | Absent | None:
        """No such route is documented, so only an answer that leaves no doubt is believed."""
        if not doubtful:
            return None
        body = self.request(parcel)
        url = str(httpx2.URL(self.address).copy_merge_params({"run_id": body["run_id"]}))
        try:
            answer = call("GET", url, self.timeout, headers=self.bearer(self.key_variable)).json()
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
