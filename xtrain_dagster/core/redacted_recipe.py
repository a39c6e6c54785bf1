"""A recipe's own texts under `data.redact`. Keys and receipts hold them, and models read them."""

from collections import Counter
from typing import TypeVar

from pydantic import BaseModel

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.schema import Recipe

T = TypeVar("T")
Replaced = dict[str, Counter[str]]
"""The counts by kind, for each field that changes."""

TEXTS = ("system_prompt", "rubric")


def redacted_recipe(recipe: Recipe) -> Recipe:
    """Names stay, since finding them takes a model. They go when the text becomes a prompt."""
    return _redacted_recipe(recipe, {})


def replaced_in_recipe(recipe: Recipe) -> Replaced:
    _redacted_recipe(recipe, replaced := Replaced())
    return replaced


def _redacted_recipe(recipe: Recipe, replaced: Replaced) -> Recipe:
    if recipe.data.redact is None:
        return recipe
    return _redacted(recipe, "", Redactor.of_kinds(recipe.data.redact.kinds), replaced)


def _redacted(section: T, field: str, redactor: Redactor, replaced: Replaced) -> T:
    if not isinstance(section, BaseModel):
        return section
    changes: dict[str, object] = {}
    for name, value in section:
        new: object
        place = f"{field}.{name}".lstrip(".")
        if name in TEXTS and value:
            if (new := redactor.text(value, counts := Counter[str]())) != value:
                replaced[place] = counts
        elif isinstance(value, tuple):
            new = tuple(
                _redacted(each, f"{place}[{n}]", redactor, replaced) for n, each in enumerate(value)
            )
        else:
            new = _redacted(value, place, redactor, replaced)
        if new != value:
            changes[name] = new
    return section.model_copy(update=changes) if changes else section
