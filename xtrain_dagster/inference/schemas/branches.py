"""What lies behind the references and alternatives of a schema in the held form."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

Node = dict[str, Any]

DEFINITIONS = "#/$defs/"
MOST_HOPS = 16
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def branches(node: Node, root: Node) -> list[Node]:
    """The schemas, none a reference or an `anyOf`, of which a value must fit one."""
    found, waiting = dict[int, Node](), [node]
    while waiting:
        if id(each := waiting.pop()) in found:
            continue
        found[id(each)] = each
        if "$ref" in each:
            waiting.append(root["$defs"][each["$ref"].removeprefix(DEFINITIONS)])
        waiting += reversed(each.get("anyOf", ()))
    return [each for each in found.values() if not each.keys() & {"$ref", "anyOf"}]


def endless(root: Node) -> list[str]:
    """The definitions that lead to a circle of references, with no object or array between."""

    def referred(node: Node) -> Iterator[str]:
        if "$ref" in node:
            yield node["$ref"].removeprefix(DEFINITIONS)
        for each in node.get("anyOf", ()):
            yield from referred(each)

    left = {name: {*referred(node)} for name, node in root.get("$defs", {}).items()}
    for _ in range(MOST_HOPS):
        left = {name: others for name, others in left.items() if any(o in left for o in others)}
    return [*left]


def are_exclusive(alternatives: list[Node], root: Node) -> bool:
    """Whether their types, their listed values or those of a required key tell them apart."""

    def differ(first: Node, second: Node, *, by_keys: bool) -> bool:
        for one, other in product(branches(first, root), branches(second, root)):
            if "enum" in one and "enum" in other:
                if {*one["enum"]} & {*other["enum"]}:
                    return False
            elif _kinds(one) & _kinds(other):
                keys = {*one.get("required", ())} & {*other.get("required", ())}
                pairs = ((one["properties"][key], other["properties"][key]) for key in keys)
                if not (by_keys and any(differ(*pair, by_keys=False) for pair in pairs)):
                    return False
        return True

    return all(differ(*pair, by_keys=True) for pair in combinations(alternatives, 2))


def _kinds(node: Node) -> set[str]:
    if "enum" in node:
        return {_KINDS[type(value)] for value in node["enum"]}
    if "type" not in node:
        return {*_KINDS.values(), "object", "array"}
    return {"number" if node["type"] == "integer" else node["type"]}
