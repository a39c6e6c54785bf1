"""The table of destinations, in the order they are sent to."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from xtrain_dagster.recipe.release import Publish
from xtrain_dagster.recipe.schema import Recipe

if TYPE_CHECKING:
    from xtrain_dagster.stages.publish.publisher import Publisher


def _written(section: str) -> Callable[[Publish], bool]:
    """Defaults alone contact nobody."""
    return lambda publish: section in publish.model_fields_set and bool(getattr(publish, section))


PUBLISHERS: dict[str, Callable[[Publish], bool]] = {
    "hub:Hub": _written("hf"),
    "lighthouse:Lighthouse": _written("lighthouse"),
    "mindx:Registration": _written("mindx"),
    "mindx:FallbackSwitch": lambda publish: publish.mindx.fallback_model is not None,
    "agenticplace:Listing": _written("agenticplace"),
    "bankon:Subname": _written("bankon"),
}


def publishers_of(recipe: Recipe) -> "list[Publisher]":
    """For the destinations that the recipe names. Only their modules are imported."""
    return [
        resolve_name(f"{__package__}.{place}")(recipe)
        for place, is_named in PUBLISHERS.items()
        if is_named(recipe.publish)
    ]
