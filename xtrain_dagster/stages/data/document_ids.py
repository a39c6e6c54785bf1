"""The ids of every passage that a document has had, so that a deleted one can still be erased."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored


class DocumentIds(Stored):
    documents: dict[str, tuple[str, ...]] = {}
    """By the document's name: its passages in all its versions, and the rows written on them."""


def read_documents(home: Home, recipe: str) -> dict[str, tuple[str, ...]]:
    path = _file(home, recipe)
    try:
        return DocumentIds.read(path).documents if path.exists() else {}
    except ValueError as error:
        raise StageError(
            f"{path} is damaged ({cause_of(error)}). Restore it, or delete it: documents that are "
            "gone can then no longer be erased by name."
        ) from None


def note_documents(home: Home, recipe: str, ids: Iterable[tuple[str, str]]) -> None:
    """Each is a document's name, and the id of one of its passages or rows."""
    before = read_documents(home, recipe)
    known = defaultdict(set, {name: set(each) for name, each in before.items()})
    for name, row_id in ids:
        known[name].add(row_id)
    documents = {name: tuple(sorted(each)) for name, each in known.items()}
    if documents != before:
        DocumentIds(documents=documents).write(_file(home, recipe))


def _file(home: Home, recipe: str) -> Path:
    return home.recipes / recipe / "documents.json"
