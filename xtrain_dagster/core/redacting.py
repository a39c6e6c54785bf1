"""A recipe's `data.redact`, with its model pinned."""

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import pin_model
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.store.store import Store

NAMES_MODEL = "data.redact.names_model"


def pin_redaction(file: RecipeFile, home: Home) -> Redaction | None:
    if (redact := file.recipe.data.redact) is None:
        return None
    names = None
    if redact.names:
        names = pin_model(redact.names_model, None, NAMES_MODEL, file, home, Store(home.store))
    return Redaction(kinds=tuple(sorted(set(redact.kinds))), names=names)
