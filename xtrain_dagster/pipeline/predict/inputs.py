"""The rows to answer, read as training reads them and with nothing left out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.parse import as_object
from xtrain_dagster.stages.data.readers.record import Hints, Written
from xtrain_dagster.stages.data.sources import local
from xtrain_dagster.stages.data.sources.pinned import Found, SourceFile
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, parse_json
from xtrain_dagster.store.store import Store

RAW_LINE = "raw_line"
"""The column of a line that has no columns of its own."""


class InputRow(NamedTuple):
    file: str
    line: int
    values: dict[str, Any]
    """As the file has them."""
    record: dict[str, Any] | BadRowError
    """As training reads them."""
    schema: Any = None
    """Arrow's, where the file has one."""


def find_files(path: str, field: str, file: RecipeFile) -> tuple[list[Found], list[str]]:
    """Those that a file, folder or glob names, and a notice of any that hold no rows."""
    return local.data_files(Source(source="local", path=path), field, file, "conversation")


@dataclass(frozen=True)
class Inputs:
    """Each iteration reads the files again, and fails if one has changed."""

    path: str
    files: tuple[SourceFile, ...]
    hints: Hints
    store: Store

    def __iter__(self) -> Iterator[InputRow]:
        source, hints = Source(source="local", path=self.path), replace(self.hints, keeps_all=True)
        for file in self.files:
            try:
                for line, record in local.records(file, source, hints, self.store):
                    yield _row(file.name, line, record)
            except BadFileError as error:
                raise UsageError(error.at(file.location)) from None


def _row(file: str, line: int, record: Any) -> InputRow:
    if isinstance(record, Written):
        given = record.record
        given = given if isinstance(given, BadRowError) else as_object(given)
        return InputRow(file, line, record.values, given, record.schema)
    try:
        value = parse_json(record) if isinstance(record, str) else record
        values = as_object({"text": value} if isinstance(value, str) else value)
    except BadRowError as error:
        return InputRow(file, line, {RAW_LINE: record}, error)
    except BadFileError as error:  # A line that nests too deeply costs no other.
        return InputRow(file, line, {RAW_LINE: record}, BadRowError(error.cause))
    return InputRow(file, line, values, values)
