"""What a stage reads of the stages before it."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, get_type_hints

from xtrain_dagster.store.entry import Entry

Awaited = Annotated[Entry, "not in the key"]
"""An input that must be there, and that does not enter the key."""


class Inputs:
    """Subclass it with one annotation for each stage that is read, under that stage's name.

    The type is `Entry`, `Awaited`, or `Entry | None` for a stage that a recipe may skip.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = dict(entries)
        for name, kind in self.declared().items():
            setattr(self, name, entries.get(name) if kind == Entry | None else entries[name])

    @classmethod
    @cache
    def declared(cls) -> dict[str, Any]:
        return get_type_hints(cls, include_extras=True)
