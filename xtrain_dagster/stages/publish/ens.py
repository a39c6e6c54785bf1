"""ENS names: whether one is valid, and who owns it on Ethereum."""

import re

from xtrain_dagster.base.addresses import keccak
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.publish.wire import SendError, call, json_object

REGISTRY = "0x00000000000c2e074ec69a0dfb2997ba6c7d2e1e"
NAME_WRAPPER = "0xd4416b13d2b3a9abae7acd5d6c2bbdbe25686401"
NOBODY = "0x" + "0" * 40
LABEL_BYTES = range(3, 256)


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
