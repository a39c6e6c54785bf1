"""Whether a recipe's data may have changed, for the sensor."""

from typing import Any

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field, sources_of, wanted_from


def source_stamp(file: RecipeFile) -> str:
    """Reads no data. Raises UsageError while a source is missing, empty or out of reach."""
    stamps = [
        SOURCES[spec.source].stamp(
            spec, address_field(field, role, spec), file, wanted_from(file.recipe, role)
        )
        for field, role, spec in sources_of(file.recipe.data)
    ]
    return hash_value([stamps, sorted(read_exclusions(file))])


def aged_out_files(file: RecipeFile, pins: SourcePins) -> set[str]:
    """Files that are still there and lie outside `window_days`, as `source_rows` names them."""
    aged = set()
    for source in pins.sources:
        has_window = "window_days" in SOURCES[source.spec.source].FIELDS
        # Feedback ages entry by entry, and `source_rows` says which have.
        if not has_window or source.is_feedback or source.spec.window_days is None:
            continue
        spec = source.spec.model_copy(update={"window_days": None})
        field = address_field(source.field, source.role, spec)
        stamps: Any = SOURCES[spec.source].stamp(
            spec, field, file, wanted_from(file.recipe, source.role)
        )
        names = {name for name, _ in stamps} - {item.name for item in source.listing.items}
        aged |= {name if source.role == "own" else f"{source.field}:{name}" for name in names}
    return aged
