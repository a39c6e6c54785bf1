"""Errors that quote a row. They reach the terminal, the logs, Dagster's history and alerts."""

from collections.abc import Iterator
from contextlib import contextmanager

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.personal_data.redactor import Redactor


@contextmanager
def redacted_errors(redactor: Redactor | None) -> Iterator[None]:
    try:
        yield
    except XtrainError as error:
        if redactor:
            error.args = (redactor.text(str(error)),)
            error.__cause__ = error.__context__ = None  # Dagster records these too.
        raise
