"""The allow-list's rules. Each takes a value, and gives what of it a receipt may hold."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from xtrain_dagster.base.redaction import HIDDEN
from xtrain_dagster.stages.receipt.locations import is_absolute, public_location
from xtrain_dagster.store.entry import UNLISTED

Rule = Callable[[Any], Any]


def verbatim(value: Any) -> Any:
    """For what users write to go with the model, such as its description or system prompt."""
    return value


def plain(value: Any) -> Any:
    """Numbers, switches, names and hashes, or a list of them."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, str):
        is_place = "://" in value or any(map(is_absolute, re.findall(r"[^\s=]{2,}", value)))
        return HIDDEN if is_place else value
    return HIDDEN if isinstance(value, dict) else value


def location(value: Any) -> Any:
    return public_location(value) if isinstance(value, str) else plain(value)


def fields(names: str = "", /, **others: Rule) -> Rule:
    """A mapping, or each of a list of them: the `plain` fields in `names`, and these others."""
    return matching(dict.fromkeys(names.split(), plain) | others)


def matching(rules: dict[str, Rule]) -> Rule:
    """Like `fields`, by the first glob that fits each name. A name that none fits is left out."""

    def keep(value: Any) -> Any:
        if isinstance(value, list):
            return [keep(item) for item in value]
        if not isinstance(value, dict):
            return plain(value)
        kept = {}
        for name, item in value.items():
            if rule := next((rules[glob] for glob in rules if fnmatchcase(name, glob)), None):
                kept[name] = rule(item)
        return kept

    return keep


def each(rule: Rule) -> Rule:
    """A mapping whose names are not known beforehand, such as scores by task."""
    return matching({"*": rule})


def declared(kind: Any) -> Rule:
    """Only what this type declares, at any depth, and no field that is `Unlisted`."""
    if get_origin(kind) is Annotated:
        return declared(get_args(kind)[0])
    if get_origin(kind) is dict:
        return each(declared(get_args(kind)[1]))
    if inner := [part for part in get_args(kind) if part not in (type(None), ...)]:
        # A list of one type, or an optional one. Of a choice of types, only plain values are kept.
        return declared(inner[0]) if len(inner) == 1 else plain
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        kinds = {name: field.rebuild_annotation() for name, field in kind.model_fields.items()}
        return matching({name: declared(k) for name, k in kinds.items() if not _is_unlisted(k)})
    return plain


def _is_unlisted(kind: Any) -> bool:
    return kind is UNLISTED or any(map(_is_unlisted, get_args(kind)))
