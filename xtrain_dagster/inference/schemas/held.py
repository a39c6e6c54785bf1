"""Checking a JSON schema, and rewriting it into the form that every engine holds to alike.

Engines pass over keywords that they lack, and differ where the standard leaves room. The held form
has only what all of them enforce. It allows nothing that the schema forbids, and it is narrower in
three ways: required keys come first, keys that are not listed need `additionalProperties`, and a
tuple has all its items.
"""

import json
import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from llguidance import LLMatcher

from xtrain_dagster.inference.schemas.branches import DEFINITIONS, are_exclusive, endless
from xtrain_dagster.inference.schemas.patterns import (
    FORMATS,
    MOST_REPEATS,
    PatternError,
    held_pattern,
)

Schema = dict[str, Any]

MOST_CHARACTERS, MOST_DEPTH, MOST_ONE_OFS = 200_000, 48, 100
MOST_INDENT, MOST_INTEGER = 20, 10**15 - 1
WHITESPACE = rf" |\n{{1,2}}[ \t]{{0,{MOST_INDENT}}}"
"""Between two tokens of JSON: llama.cpp's rule, which lets no answer run on in blanks."""
OPTIONS = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
ANY_OBJECT: Schema = {"type": "object", **OPTIONS}
NOTES = {
    "$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default",
    "example", "examples", "deprecated", "readOnly", "writeOnly", "discriminator",
}  # fmt: skip
KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "integer": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_META_SCHEMA = Draft202012Validator(
    Draft202012Validator.META_SCHEMA, format_checker=Draft202012Validator.FORMAT_CHECKER
)


class SchemaError(ValueError):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"at {place:.200}: {cause:.300}")


def schema_text(schema: Mapping[str, Any]) -> str:
    """For keys and hashes. The order of a schema's properties is the order of the answer's."""
    return json.dumps(schema, separators=(",", ":"))


def held_schema(schema: object) -> Schema:
    """Raises SchemaError. Holding a held schema changes nothing, and nothing is fetched."""
    _require_json(schema, "#", 0)
    if len(json.dumps(schema)) > MOST_CHARACTERS:
        raise SchemaError("#", f"a schema may have {MOST_CHARACTERS:,} characters")
    _require_valid(schema, "#")
    holder = _Holder(schema)
    held = holder.node(schema, "#") or {"type": "object"}
    definitions: dict[str, Schema] = {}
    while len(definitions) < len(holder.targets):  # A definition may refer to further ones.
        place, target = holder.targets[len(definitions)]
        definitions[f"d{len(definitions)}"] = holder.node(target, place)
    held = {**held, **({"$defs": definitions} if definitions else {}), **OPTIONS}
    places = dict(zip(definitions, (place for place, _ in holder.targets), strict=True))
    if circular := endless(held):
        raise SchemaError(places[circular[0]], "its references never come to a value")
    for place, alternatives in holder.one_ofs.items():
        if len(alternatives) > MOST_ONE_OFS or not are_exclusive(alternatives, held):
            raise SchemaError(place, "no engine checks that only one of these fits. Use anyOf")
    grammar = LLMatcher.grammar_from_json_schema(schema_text(held))
    if problems := LLMatcher.validate_grammar_with_warnings(grammar)[1]:
        raise SchemaError("#", " ".join(problems[0].split()))
    return held


class _Holder:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.targets: list[tuple[str, Any]] = []
        """What is referred to. They are numbered, since llama.cpp confuses some names."""
        self.one_ofs: dict[str, list[Schema]] = {}

    def node(self, given: Any, place: str) -> Schema:
        if given is False:
            raise SchemaError(place, "no value fits false. Take it out")
        if given is True:
            return {}
        if "$id" in given and place != "#":
            raise SchemaError(f"{place}/$id", "only the whole schema may have one")
        node = {k: v for k, v in given.items() if k not in NOTES and not k.startswith("x-")}
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in node:
                _allow_only(node, {keyword}, place, f"beside {keyword}")
                return self._joined(keyword, node[keyword], f"{place}/{keyword}")
        if "enum" in node or "const" in node:
            return _listed(node, place)
        implied = [kind for kind, own in KEYWORDS.items() if node.keys() & own]
        types = node.get("type", implied)
        types = [types] if isinstance(types, str) else types
        if "type" not in node and "integer" in implied:
            types = ["number"]
        known = {"type", *(keyword for kind in types for keyword in KEYWORDS.get(kind, ()))}
        _allow_only(node, known, place, f"for the type {' or '.join(types)}" if types else "here")
        each = [{"type": kind, **self._typed(kind, node, place)} for kind in types]
        if len(each) > 1:
            return {"anyOf": each}
        return each[0] if each else {}

    def _joined(self, keyword: str, value: Any, place: str) -> Schema:
        if keyword == "$ref":
            return {"$ref": f"{DEFINITIONS}d{self._number_of(value, place)}"}
        if keyword == "allOf" and len(value) > 1:
            raise SchemaError(place, "not every engine holds to several. Merge them into one")
        each = [self.node(part, f"{place}/{n}") for n, part in enumerate(value)]
        if keyword == "oneOf":
            self.one_ofs[place] = each
        return each[0] if keyword == "allOf" else {"anyOf": each}

    def _number_of(self, reference: str, place: str) -> int:
        if reference != "#" and not reference.startswith("#/"):
            raise SchemaError(place, "it must begin with #/. Nothing is fetched: copy it to $defs")
        places = [known for known, _ in self.targets]
        if reference in places:
            return places.index(reference)
        target = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(place, f"the schema has no {reference}") from None
        if not reference.startswith(DEFINITIONS) or reference.count("/") > 2:
            _require_valid(target, reference)
        self.targets.append((reference, target))
        return len(places)

    def _typed(self, kind: str, node: Schema, place: str) -> Schema:
        for bound in ("minItems", "maxItems", "minLength", "maxLength"):
            if node.get(bound, 0) > MOST_REPEATS:
                raise SchemaError(f"{place}/{bound}", f"it may be {MOST_REPEATS:,} at most")
        for least, most in (("minItems", "maxItems"), ("minLength", "maxLength")):
            if node.get(least, 0) > node.get(most, MOST_REPEATS):
                raise SchemaError(f"{place}/{least}", f"it is more than {most}")
        if kind == "object":
            return self._object(node, place)
        if kind == "array":
            return self._array(node, place)
        if kind == "string":
            return _string(node, place)
        return _integer(node, place) if kind == "integer" else {}

    def _object(self, node: Schema, place: str) -> Schema:
        listed, required = node.get("properties", {}), node.get("required", [])
        others = node.get("additionalProperties", "properties" not in node)
        if others is False and (unlisted := [name for name in required if name not in listed]):
            raise SchemaError(f"{place}/required", f"{unlisted[0]!r} is not in properties")
        if "" in listed or "" in required:
            raise SchemaError(place, "a property needs a name")
        if others is not False and any({*name} & {*'"\\]^'} for name in (*listed, *required)):
            cause = 'llama.cpp cannot tell other keys from one with ", \\, ] or ^ in it. Rename it'
            raise SchemaError(f"{place}/additionalProperties", cause)
        # llama.cpp writes the required ones first, whatever the schema's order.
        names = sorted(dict.fromkeys([*listed, *required]), key=lambda name: name not in required)
        properties = {
            name: self.node(listed.get(name, others), f"{place}/properties/{name}")
            for name in names
        }
        if not isinstance(others, bool):
            others = self.node(others, f"{place}/additionalProperties") or True
        if not properties and others is True:
            return {}
        required = names[: len(required)]
        return {"properties": properties, "required": required, "additionalProperties": others}

    def _array(self, node: Schema, place: str) -> Schema:
        bounds: Schema = {
            name: int(node[name]) for name in ("minItems", "maxItems") if name in node
        }
        if "prefixItems" not in node:
            return {"items": self.node(node.get("items", True), f"{place}/items"), **bounds}
        count = len(node["prefixItems"])
        fits = bounds.get("minItems", 0) <= count <= bounds.get("maxItems", count)
        if node.get("items", False) is not False or not fits:
            raise SchemaError(f"{place}/prefixItems", "it must list all of the array's items")
        each = [self.node(v, f"{place}/prefixItems/{n}") for n, v in enumerate(node["prefixItems"])]
        return {"prefixItems": each, "minItems": count, "maxItems": count}


def _string(node: Schema, place: str) -> Schema:
    if "pattern" not in node and "format" not in node:
        return {name: int(node[name]) for name in ("minLength", "maxLength") if name in node}
    keyword = "pattern" if "pattern" in node else "format"
    own = {name: node[name] for name in KEYWORDS["string"] if name in node}
    _allow_only(own, {keyword}, place, f"beside {keyword}")
    if keyword == "format" and node["format"] not in FORMATS:
        known = ", ".join(FORMATS)
        raise SchemaError(f"{place}/format", f"use one of {known}, or a pattern")
    try:
        return {
            "pattern": held_pattern(
                node["pattern"] if keyword == "pattern" else FORMATS[node["format"]]
            )
        }
    except PatternError as error:
        raise SchemaError(f"{place}/pattern", str(error)) from None


def _integer(node: Schema, place: str) -> Schema:
    """llama.cpp reads one bound on each side, and errs with one alone: 10 passes for 100 and up."""
    if node.keys().isdisjoint(KEYWORDS["integer"]):
        return {}
    low = math.ceil(node.get("minimum", -MOST_INTEGER))
    high = math.floor(node.get("maximum", MOST_INTEGER))
    low = max(low, math.floor(node.get("exclusiveMinimum", low - 1)) + 1, -MOST_INTEGER)
    high = min(high, math.ceil(node.get("exclusiveMaximum", high + 1)) - 1, MOST_INTEGER)
    if low > high:
        raise SchemaError(place, "no integer of up to 15 digits lies between its bounds")
    return {"minimum": low, "maximum": high}


def _listed(node: Schema, place: str) -> Schema:
    keyword = "const" if "const" in node else "enum"
    _allow_only(node, {"enum", "const", "type"}, place, f"beside {keyword}")
    values, validator = [node["const"]] if "const" in node else node["enum"], Draft202012Validator
    if not values:
        raise SchemaError(f"{place}/enum", "it needs a value")
    others = validator({name: value for name, value in node.items() if name != keyword})
    for value in values:
        if isinstance(value, dict | list):
            raise SchemaError(f"{place}/{keyword}", "it cannot hold an object or an array")
        if error := best_match(others.iter_errors(value)):
            advice = "In YAML, put numbers, yes and no in quotes to make them text"
            raise SchemaError(f"{place}/{keyword}", f"{error.message:.200}. {advice}")
    return {"enum": [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]}


def _allow_only(node: Schema, keywords: set[str], place: str, where: str) -> None:
    for keyword in node:
        if keyword not in keywords:
            cause = f"not every engine holds an answer to this keyword {where}. Take it out"
            if keyword not in Draft202012Validator.VALIDATORS:
                cause = "no engine knows this keyword. Take it out, or put a field under properties"
            raise SchemaError(f"{place}/{keyword}", cause)


def _require_json(value: object, place: str, depth: int) -> None:
    if depth > MOST_DEPTH:
        raise SchemaError(place, f"a schema may nest {MOST_DEPTH} levels deep")
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and not isinstance(name, str):
                raise SchemaError(place, f"the key {name!r} is not text. Put it in quotes")
            _require_json(name, place, depth)
            _require_json(each, f"{place}/{name}", depth + 1)
    elif isinstance(value, str):
        if value.encode(errors="replace").decode() != value:
            raise SchemaError(place, "its text is damaged")
    elif isinstance(value, float) and not math.isfinite(value):
        raise SchemaError(place, f"JSON has no {value}")
    elif not isinstance(value, int | float | None):
        raise SchemaError(place, f"JSON has no {type(value).__name__}")


def _require_valid(schema: object, place: str) -> None:
    if error := best_match(_META_SCHEMA.iter_errors(schema)):
        inside = "".join(f"/{step}" for step in error.absolute_path)
        cause = f"it is not a valid JSON schema: {error.message}"
        if error.instance is None and "type" in error.absolute_path:
            cause = 'as a type, "null" needs its quotes'
        raise SchemaError(place + inside, cause)
