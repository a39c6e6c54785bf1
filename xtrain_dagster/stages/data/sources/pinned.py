"""A source as it stood when the run began."""

from dataclasses import dataclass
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_text
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.stage import Pins
from xtrain_dagster.personal_data.redaction import Redaction, redaction_identity
from xtrain_dagster.recipe.data import Generate, Source
from xtrain_dagster.recipe.functions import Code
from xtrain_dagster.stages.data.quarantine.pinned import QuarantinePins
from xtrain_dagster.stages.data.row import Kind

Role = Literal["own", "validation", "mixed"]
Wanted = Kind | Literal["documents", "prompts"]
"""What a source's files are read for: rows of a kind, or passages and people's own rows."""
OWN_FILES = "the data"
"""The name in a key of the files that `data` itself names."""
FEEDBACK = "feedback"
"""What stands for the file's name in the rows of that source."""


def pin_name(field: str) -> str:
    """The name in a key of what the source in this field holds."""
    return OWN_FILES if field == "data" else field


@dataclass(frozen=True)
class Found:
    """A file that has been listed, and not opened."""

    name: str
    location: str
    bytes: int
    modified: float | None
    stamp: str
    """Changes whenever the content may have."""
    chosen: bool = False
    """The recipe names this very file."""


class SourceFile(Record):
    """One file; a whole Hub data set or CID; or a span of the entries of feedback."""

    name: str
    location: str
    digest: str
    """Changes when the content does: a SHA-256, an ETag, a commit or a CID."""
    bytes: int = 0
    group: str = ""
    """`max_samples` is shared evenly among groups."""


class Listing(Record):
    items: tuple[SourceFile, ...]
    notices: tuple[str, ...] = ()
    whole: str | None = None
    """Where the items are pieces of one file, its digest."""

    @property
    def digests(self) -> dict[str, JsonValue]:
        return {item.name: self.whole or item.digest for item in self.items}


class PinnedSource(Record):
    field: str
    """`data`, `data.eval_path` or `data.mix[0]`."""
    role: Role
    spec: Source
    listing: Listing
    transform: Code | None = None

    @property
    def is_feedback(self) -> bool:
        return self.spec.source == "feedback"


class SourcePins(Pins):
    kind: Kind
    sources: tuple[PinnedSource, ...]
    excluded: tuple[str, ...] = ()
    excluded_digest: str | None = None
    slices: tuple[str, ...] = ()
    """The columns that the held-out rows are sliced by."""
    answer_schema: str | None = None
    """As `schema_text` writes it."""
    generate: Generate | None = None
    redaction: Redaction | None = None
    has_labels: bool = False
    quarantine: QuarantinePins = QuarantinePins()

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {
            "the kind of data": self.kind,
            "the excluded rows": self.excluded_digest,
        }
        if self.slices:
            content["the columns to slice by"] = list(self.slices)
        if self.generate:
            content["what the teacher writes"] = self.generate
        if self.answer_schema:
            content["the answers' schema"] = hash_text(self.answer_schema)
        if self.redaction:
            content["what is redacted"] = redaction_identity(self.redaction)
            content["whether the answers are labels"] = self.has_labels
        for source in self.sources:
            name = pin_name(source.field)
            content[name] = source.listing.digests
            if source.listing.notices:
                content[f"what {name} leaves unread"] = list(source.listing.notices)
            if source.transform:
                content[f"{source.field}.transform"] = source.transform.digest
            if source.field.startswith("data.mix"):
                settings = source.spec.model_dump(mode="json", exclude={"path", "gateway"})
                content[f"the settings of {name}"] = settings
        return content | self.quarantine.content()
