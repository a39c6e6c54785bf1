"""What is redacted: the same for a recipe's rows and for its release's prompts."""

from xtrain_dagster.base.record import Record
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.redact import PersonalKind


class Redaction(Record):
    kinds: tuple[PersonalKind, ...]
    names: Weights | None = None
    """The model that finds people's names, if they are replaced."""
