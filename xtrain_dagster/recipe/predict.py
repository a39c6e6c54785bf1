"""The recipe's `predict` section."""

from pydantic import Field

from xtrain_dagster.recipe.section import Section


class Predict(Section):
    path: str = Field(min_length=1)
    """The rows that the live release answers: a file, folder or glob, found as `data.path` is."""
    output: str = Field(min_length=1)
    """The file that gets them, relative to the recipe. Its suffix names the format."""
    input_column: str | None = None
    """The column that holds each row's text, where it is not named as in the training rows."""
