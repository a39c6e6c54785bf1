"""The table of destinations, in the order they are sent to."""

from operator import attrgetter

from xtrain_dagster.base.table import Table
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.publish.publisher import Publisher

PUBLISHERS: Table[type[Publisher]] = Table(
    __package__,
    {
        "ollama": "ollama:OllamaPublisher",
        "hf": "hub:Hub",
        "lighthouse": "lighthouse:LighthousePublisher",
        "mindx": "mindx:MindxRegistration",
        "mindx.fallback_model": "mindx:FallbackSwitch",
        "agenticplace": "agenticplace:AgenticPlaceListing",
        "bankon": "bankon:Subname",
    },
)
"""By the field of `publish` that turns each on."""


def publishers_of(recipe: Recipe) -> list[Publisher]:
    """For the destinations that the recipe itself names. Defaults alone contact nobody."""
    publish = recipe.publish
    return [
        PUBLISHERS[field](recipe)
        for field in PUBLISHERS
        if field.partition(".")[0] in publish.model_fields_set
        and attrgetter(field)(publish) is not None
    ]


def followers_of(recipe: Recipe) -> list[Publisher]:
    return [each for each in publishers_of(recipe) if each.follows_live]
