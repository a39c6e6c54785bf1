"""What a stage reads of the stages before it."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, get_type_hints

from xtrain_dagster.store.entry import Entry

Awaited = Annotated[Entry, "not in the key"]
"""An input that must be there, and that does not enter the key."""
AwaitedIfAny = Annotated[Entry | None, "not in the key"]
"""The same, of a stage that a recipe may skip."""


class Inputs:
    """Subclass it with one annotation for each stage that is read, under that stage's name.

    The type is `Entry` or `Awaited`; for a stage that a recipe may skip, `Entry | None` or
    `AwaitedIfAny`.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = dict(entries)
        for name, kind in self.declared().items():
            may_lack = kind in (Entry | None, AwaitedIfAny)
            setattr(self, name, entries.get(name) if may_lack else entries[name])

    @classmethod
    @cache
    def declared(cls) -> dict[str, Any]:
        return get_type_hints(cls, include_extras=True)
