"""mindX: registering a release, and on request making it the fallback model."""

from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.destinations.service import Directory, HttpPublisher
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing
from xtrain_dagster.stages.publish.wire import SendError, call, json_object

SERVER_VARIABLE = "MINDXTRAIN_API_BASE_URL"


class MindxRegistration(Directory):
    name = section = "mindx"
    server_variable = SERVER_VARIABLE
    after = ("hf", "lighthouse")

    def describe(self) -> str:
        return "a registration as a chat agent"

    def why_withheld(self, outgoing: Outgoing | None) -> str | None:
        wanted = self.recipe.publish.mindx.register_as_capability
        return None if wanted else "register_as_capability is false"

    def check(self) -> None:
        publish = self.recipe.publish
        if not publish.hf and "lighthouse" not in publish.model_fields_set:
            raise UsageError(
                "publish.mindx registers where the weights are, and they go nowhere. "
                "Add publish.hf or publish.lighthouse."
            )
        super().check()

    def request(self, outgoing: Outgoing) -> dict[str, Any]:
        return {
            "run_id": self.run_id(outgoing),
            "hf_url": outgoing.where("hf") or "",
            "cid": outgoing.where("lighthouse") or "",
            "capability": "chat",
        }


class FallbackSwitch(HttpPublisher):
    name = "mindx_fallback"
    section = "mindx"
    server_variable = SERVER_VARIABLE
    after = ("hf", "lighthouse", "mindx")
    repeatable = True  # It sets a value.

    @property
    def address(self) -> str:
        registration = super().address.partition("?")[0]
        return f"{registration.rstrip('/').rpartition('/')[0]}/config/fallback-model"

    @property
    def key_variable(self) -> str:
        return super().key_variable or "MINDXTRAIN_API_KEY"

    def describe(self) -> str:
        mindx = self.recipe.publish.mindx
        return f"{mindx.fallback_model} as the fallback model of {mindx.fallback_provider}"

    def request(self, outgoing: Outgoing) -> dict[str, JsonValue]:
        mindx = self.recipe.publish.mindx
        return {"provider": mindx.fallback_provider, "model": mindx.fallback_model}

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent:
        """The model that it replaces is noted first, in case the answer that names it is lost."""
        mindx = self.recipe.publish.mindx
        question = {"provider": mindx.fallback_provider}
        response = call("GET", self.address, self.timeout, params=question, headers=self.headers())
        current = json_object(response).get("default_model")
        if current != mindx.fallback_model:
            return Absent({"previous": current})
        # Whichever request made the switch knows what it replaced.
        earlier = [sent for _, sent in outgoing.earlier(self.name)]
        previous = current
        for sent in filter(None, [*earlier, outgoing.release.destinations.get(self.name)]):
            if sent.request == self.fingerprint(outgoing) and isinstance(sent.answer, dict):
                previous = sent.answer.get("previous", previous)
        return Arrived({**question, "previous": previous, "current": current})

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        body, headers = self.request(outgoing), self.headers()
        answer = json_object(call("PATCH", self.address, self.timeout, json=body, headers=headers))
        if answer.get("success") is not True:
            raise SendError(f"it did not switch: {answer}")
        return Arrived(answer)
