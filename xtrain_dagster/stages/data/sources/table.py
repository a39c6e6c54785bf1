"""The table of sources, and all that one recipe reads."""

from collections.abc import Iterator
from importlib import import_module
from typing import Literal, Protocol, cast

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Data, Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.sources.pinned import Listing, SourceFile
from xtrain_dagster.store.store import Store

Role = Literal["own", "validation", "mixed"]

_FILES = ("path", "split", "window_days", "sample_by")
# Each source's module, the field that holds its address, and the other fields it alone heeds.
SOURCES = {
    "local": ("local", _FILES),
    "mindx_dreams": ("dreams", ("path", "window_days", "include_evolutions")),
    "hf": ("hub", ("hf_id", "split", "hf_config", "revision", "streaming")),
    "lighthouse": ("ipfs", ("cid", "path", "hf_id", "gateway", "split", "sample_by")),
}


class SourceModule(Protocol):
    def pin(self, spec: Source, field: str, invocation: Invocation, kind: Kind) -> Listing:
        """What the source holds now, by content."""

    def stamp(self, spec: Source, field: str, file: RecipeFile, kind: Kind) -> object:
        """A value that changes whenever the source may have, found without reading it."""

    def records(self, item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records: ...


def module_for(spec: Source) -> SourceModule:
    return cast(SourceModule, import_module(f"{__package__}.{SOURCES[spec.source][0]}"))


def address_field(field: str, role: Role, spec: Source) -> str:
    return field if role == "validation" else f"{field}.{SOURCES[spec.source][1][0]}"


def sources_of(data: Data) -> Iterator[tuple[str, Role, Source]]:
    yield "data", "own", data
    if data.eval_path:
        shared = data.model_dump(include={"columns", "transform", "system_prompt", "sample_by"})
        spec = Source(source="local", path=data.eval_path, split="validation", **shared)
        yield "data.eval_path", "validation", spec
    for number, mixed in enumerate(data.mix):
        yield f"data.mix[{number}]", "mixed", mixed


def unheeded(field: str, spec: Source) -> list[str]:
    """Notices for what the recipe sets and this source has no use for."""
    others = {name for _, names in SOURCES.values() for name in names}
    return [
        f"{field}.{name} did not apply, because the source is {spec.source}."
        for name in sorted(others - set(SOURCES[spec.source][1]))
        if getattr(spec, name) != Source.model_fields[name].default
    ]
