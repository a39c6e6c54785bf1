"""mindX: registering a release, and on request making it the fallback model."""

from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.delivery import Delivery
from xtrain_dagster.stages.publish.destinations.directory import Directory
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Parcel, Publisher
from xtrain_dagster.stages.publish.wire import SendError, call, json_object, require_url, route_of

BASE_VARIABLE = "MINDXTRAIN_API_BASE_URL"
KEY_VARIABLE = "MINDXTRAIN_API_KEY"


class MindxRegistration(Directory):
    name = "mindx"
    after = ("hf", "lighthouse")

    @property
    def address(self) -> str:
        return route_of(self.recipe.publish.mindx, BASE_VARIABLE)

    @property
    def key_variable(self) -> str | None:
        return self.recipe.publish.mindx.api_key_env

    def describe(self) -> str:
        return "a registration as a chat agent"

    def why_withheld(self, parcel: Parcel | None) -> str | None:
        wanted = self.recipe.publish.mindx.register_as_capability
        return None if wanted else "register_as_capability is false"

    def check(self) -> None:
        publish = self.recipe.publish
        if not publish.hf and "lighthouse" not in publish.model_fields_set:
            raise UsageError(
                "publish.mindx registers where the weights are, and they go nowhere. "
                "Add publish.hf or publish.lighthouse."
            )
        require_url(self.address, "publish.mindx.api_url")
        self.bearer(self.key_variable)

    def request(self, parcel: Parcel) -> dict[str, Any]:
        return {
            "run_id": self.run_id(parcel),
            "hf_url": parcel.where("hf") or "",
            "cid": parcel.where("lighthouse") or "",
            "capability": "chat",
        }


class FallbackSwitch(Publisher):
    name = "mindx_fallback"
    after = ("hf", "lighthouse", "mindx")
    repeatable = True  # It sets a value.

    @property
    def address(self) -> str:
        registration = route_of(self.recipe.publish.mindx, BASE_VARIABLE).partition("?")[0]
        return f"{registration.rstrip('/').rpartition('/')[0]}/config/fallback-model"

    def describe(self) -> str:
        mindx = self.recipe.publish.mindx
        return f"{mindx.fallback_model} as the fallback model of {mindx.fallback_provider}"

    def check(self) -> None:
        require_url(self.address, "publish.mindx.api_url")
        self._headers()

    def request(self, parcel: Parcel) -> dict[str, JsonValue]:
        mindx = self.recipe.publish.mindx
        return {"provider": mindx.fallback_provider, "model": mindx.fallback_model}

    def look(self, parcel: Parcel, doubtful: Delivery | None) -> Arrived | Absent:
        """The model that it replaces is noted first, in case the answer that names it is lost."""
        mindx = self.recipe.publish.mindx
        question = {"provider": mindx.fallback_provider}
        response = call("GET", self.address, self.timeout, params=question, headers=self._headers())
        current = json_object(response).get("default_model")
        if current != mindx.fallback_model:
            return Absent({"previous": current})
        # Whichever request made the switch knows what it replaced.
        earlier = [sent for _, sent in parcel.earlier(self.name)]
        previous = current
        for sent in filter(None, [*earlier, parcel.release.destinations.get(self.name)]):
            if sent.request == self.fingerprint(parcel) and isinstance(sent.answer, dict):
                previous = sent.answer.get("previous", previous)
        return Arrived({**question, "previous": previous, "current": current})

    def send(self, parcel: Parcel, reporter: Reporter) -> Arrived:
        body, headers = self.request(parcel), self._headers()
        answer = json_object(call("PATCH", self.address, self.timeout, json=body, headers=headers))
        if answer.get("success") is not True:
            raise SendError(f"it did not switch: {answer}")
        return Arrived(answer)

    def _headers(self) -> dict[str, str]:
        return self.bearer(self.recipe.publish.mindx.api_key_env or KEY_VARIABLE)
