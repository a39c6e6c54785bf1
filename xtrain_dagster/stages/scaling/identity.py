"""An experiment's `unique_id`, which other implementations of the same config compute too."""

import hashlib
import json
from collections.abc import Mapping
from typing import ClassVar

from xtrain_dagster.recipe.section import Section


class Named(Section):
    TYPE: ClassVar[str]
    """The class's name in the id. It is fixed text, whatever the class is called here."""


def canonical(value: object) -> bytes:
    return json.dumps(_plain(value), sort_keys=True, separators=(",", ":")).encode()


def unique_id(value: object) -> str:
    return hashlib.blake2s(canonical(value), digest_size=10).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, Named):
        return {"__type__": value.TYPE, "__value__": _plain(dict(value))}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be part of a unique_id.")
