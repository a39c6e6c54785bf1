"""BANKON: an ENS subname. Setting one overwrites it in silence, so its owner is read first."""

import re
from dataclasses import replace
from functools import cached_property
from urllib.parse import urlsplit

from pydantic import JsonValue

from xtrain_dagster.base.addresses import keccak
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.destinations.service import HttpPublisher
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing
from xtrain_dagster.stages.publish.wire import SendError, call, json_object, require_url

REGISTRY = "0x00000000000c2e074ec69a0dfb2997ba6c7d2e1e"
NAME_WRAPPER = "0xd4416b13d2b3a9abae7acd5d6c2bbdbe25686401"
NOBODY = "0x" + "0" * 40
LABEL_BYTES = range(3, 256)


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


def normalised(name: str, place: str) -> str:
    """By ENSIP-15."""
    from ens_normalize import DisallowedSequence, ens_normalize  # It loads large tables.

    try:
        if normal := ens_normalize(name):
            return normal
        cause = "It is empty"
    except DisallowedSequence as error:
        cause = error.general_info
    raise UsageError(f"{place}: {name!r} is not a valid ENS name. {cause}.{_suggestion(name)}")


def normalised_label(label: str, place: str) -> str:
    if "." in label:
        raise UsageError(f"{place}: {label!r} has a dot, so it is two labels.{_suggestion(label)}")
    normal = normalised(label, place)
    if len(normal.encode()) not in LABEL_BYTES:
        raise UsageError(f"{place}: BANKON takes labels of 3 to 255 bytes, and not {label!r}.")
    return normal


def namehash(name: str) -> bytes:
    node = bytes(32)
    for label in reversed(name.split(".")):
        node = keccak(node + keccak(label.encode()))
    return node


def owner_of(name: str, rpc_url: str, timeout: float) -> str | None:
    """In lower case. The registry gives the wrapper for a wrapped name, so that is asked next."""

    def ask(method: str, *parameters: object) -> str:
        question = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
        answer = json_object(call("POST", rpc_url, timeout, json=question))
        if not isinstance(answer.get("result"), str):
            raise SendError(f"the Ethereum node answered {answer.get('error')}", transient=True)
        return answer["result"].lower()

    def address_from(contract: str, function: bytes) -> str:
        data = keccak(function)[:4] + namehash(name)
        word = ask("eth_call", {"to": contract, "data": f"0x{data.hex()}"}, "latest")
        if not re.fullmatch("0x0{24}[0-9a-f]{40}", word):
            raise SendError(f"the Ethereum node gave no owner for {name}", transient=True)
        return f"0x{word[-40:]}"

    # Test networks have a registry at the same address, in which most names are free.
    if (chain := ask("eth_chainId")) != "0x1":
        raise SendError(f"the Ethereum node is on chain {chain}, and ENS is on mainnet")
    owner = address_from(REGISTRY, b"owner(bytes32)")
    if owner == NAME_WRAPPER:
        owner = address_from(NAME_WRAPPER, b"ownerOf(uint256)")
    return None if owner == NOBODY else owner


def _suggestion(name: str) -> str:
    plain = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
    return f" A valid label would be {plain}." if len(plain) >= 3 else ""
