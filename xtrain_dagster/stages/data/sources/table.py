"""The table of sources, and all that one recipe reads."""

from collections.abc import Iterator
from typing import Protocol

from xtrain_dagster.base.table import Table
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Data, Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.kinds import kind_for
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.sources.pinned import Listing, Role, SourceFile, Wanted
from xtrain_dagster.store.store import Store


class SourceModule(Protocol):
    FIELDS: tuple[str, ...]
    """The field that holds its address, then the others that not every source uses."""

    def pin(self, spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
        """What the source holds now, by content."""

    def stamp(self, spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
        """A value that changes whenever the source may have, found without reading it."""

    def records(self, item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records: ...


SOURCES: Table[SourceModule] = Table(
    __package__,
    {
        "local": "local",
        "mindx_dreams": "dreams",
        "hf": "hub",
        "lighthouse": "ipfs",
        "feedback": "feedback",
    },
)


def address_field(field: str, role: Role, spec: Source) -> str:
    return field if role == "validation" else f"{field}.{SOURCES[spec.source].FIELDS[0]}"


def wanted_from(recipe: Recipe, role: Role) -> Wanted:
    if role == "own" and recipe.data.generate == "questions":
        return "documents"
    if role != "mixed" and recipe.data.generate == "answers":
        return "prompts"
    return kind_for(recipe)


def sources_of(data: Data) -> Iterator[tuple[str, Role, Source]]:
    yield "data", "own", _as_read(data)
    if data.eval_path:
        shared = data.model_dump(include={"columns", "transform", "system_prompt", "sample_by"})
        spec = Source(source="local", path=data.eval_path, split="validation", **shared)
        yield "data.eval_path", "validation", spec
    for number, mixed in enumerate(data.mix):
        role: Role = "own" if mixed.source == "feedback" else "mixed"
        yield f"data.mix[{number}]", role, _as_read(mixed)


def _as_read(spec: Source) -> Source:
    """All feedback is read, since any entry may replace another. `dataset_shards` samples it."""
    if spec.source != "feedback":
        return spec
    return spec.model_copy(update={"columns": {}, "transform": None, "max_samples": None})


def unheeded(field: str, spec: Source) -> list[str]:
    """Notices for what the recipe sets and this source has no use for."""
    others = {name for source in SOURCES.values() for name in source.FIELDS}
    return [
        f"{field}.{name} did not apply, because the source is {spec.source}."
        for name in sorted(others - set(SOURCES[spec.source].FIELDS))
        if getattr(spec, name) != Source.model_fields[name].default
    ]
