"""A recipe's own texts under `data.redact`. Keys and receipts hold them, and models read them."""

from typing import TypeVar

from pydantic import BaseModel

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.schema import Recipe

T = TypeVar("T")

TEXTS = ("system_prompt", "rubric")


def redacted_recipe(recipe: Recipe) -> Recipe:
    """Names stay, since finding them takes a model. They go when the text becomes a prompt."""
    if recipe.data.redact is None:
        return recipe
    return _redacted(recipe, Redactor.of_kinds(recipe.data.redact.kinds))


def _redacted(section: T, redactor: Redactor) -> T:
    if not isinstance(section, BaseModel):
        return section
    changes: dict[str, object] = {}
    for name, value in section:
        new: object
        if name in TEXTS and value:
            new = redactor.text(value)
        elif isinstance(value, tuple):
            new = tuple(_redacted(each, redactor) for each in value)
        else:
            new = _redacted(value, redactor)
        if new != value:
            changes[name] = new
    return section.model_copy(update=changes) if changes else section
