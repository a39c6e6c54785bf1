"""BANKON: an ENS subname. Setting one overwrites it in silence, so its owner is read first."""

from dataclasses import replace
from functools import cached_property
from urllib.parse import urlsplit

from pydantic import JsonValue

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.destinations.service import HttpPublisher
from xtrain_dagster.stages.publish.ens import normalised, normalised_label, owner_of
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing
from xtrain_dagster.stages.publish.wire import SendError, require_url


class Subname(HttpPublisher):
    name = section = "bankon"
    server_variable = "MINDXTRAIN_BANKON_ENS_URL"

    @property
    def label(self) -> str:
        return self.recipe.publish.bankon.subname or self.recipe.meta.run_name

    @cached_property
    def body(self) -> dict[str, str]:
        bankon = self.recipe.publish.bankon
        place = "publish.bankon.subname" + ("" if bankon.subname else ", by default meta.run_name")
        return {
            "parent": normalised(bankon.ens_parent, "publish.bankon.ens_parent"),
            "subname": normalised_label(self.label, place),
        }

    @property
    def full(self) -> str:
        return f"{self.body['subname']}.{self.body['parent']}"

    def describe(self) -> str:
        return f"the name {self.full}, unless it has an owner"

    def check(self) -> None:
        self.describe()
        super().check()
        self._rpc_url()

    def request(self, outgoing: Outgoing) -> JsonValue:
        return [self.recipe.publish.bankon.ens_parent.lower(), self.label.lower()]

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent:
        owner = owner_of(self.full, self._rpc_url(), self.timeout)
        if owner is None:
            return Absent()
        arrived = Arrived({"full": self.full, "owner": owner}, self.full)
        # A name is the recipe's, not one release's. It was free when any of them asked for it.
        asked = [
            sent
            for sent in (*(sent for _, sent in outgoing.earlier(self.name)), doubtful)
            if sent and sent.request == self.fingerprint(outgoing) and sent.status != "failed"
        ]
        seen = [sent.answer.get("owner") for sent in asked if isinstance(sent.answer, dict)]
        ours = self.recipe.publish.bankon.owner or next(filter(None, seen), None)
        if owner == str(ours).lower():
            return arrived
        if asked and not ours:
            notice = (
                f"{self.full} was free when xtrain asked for it, and now belongs to {owner}. "
                "Check that this is you, and give it as publish.bankon.owner."
            )
            return replace(arrived, notices=(notice,))
        raise SendError(
            f"{self.full} belongs to {owner}, and was left alone. Choose another "
            "publish.bankon.subname or, if that address is yours, give it as publish.bankon.owner."
        )

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        answer = self.post(outgoing, self.body)
        if (answer.get("full") or self.full) != self.full:
            raise SendError(f"it set {answer['full']}, and {self.full} was asked for")
        return Arrived(answer, self.full)

    def _rpc_url(self) -> str:
        variable = self.recipe.publish.bankon.rpc_url_env
        url = self.credential(variable, "an Ethereum node's address, to read the name's owner,")
        require_url(url, variable)
        # Providers put their key last in the path.
        self.secrets.add(urlsplit(url).path.rstrip("/").rpartition("/")[2])
        return url
