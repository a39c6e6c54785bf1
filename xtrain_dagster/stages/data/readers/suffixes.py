"""Which reader a file's name asks for."""

from collections.abc import Callable
from pathlib import PurePosixPath

from xtrain_dagster.base.table import Table
from xtrain_dagster.stages.data.readers.record import Records
from xtrain_dagster.stages.data.values import BadFileError

READERS: Table[Callable[..., Records]] = Table(
    __package__,
    {
        ".jsonl": "json_files:read_json",
        ".ndjson": "json_files:read_json",
        ".json": "json_files:read_json",
        ".csv": "tables:read_csv",
        ".tsv": "tables:read_csv",
        ".xlsx": "workbook:read_xlsx",
        ".parquet": "columnar:read_parquet",
        ".arrow": "columnar:read_arrow",
        ".feather": "columnar:read_arrow",
        ".txt": "text:read_text",
        ".md": "text:read_markdown",
        ".markdown": "text:read_markdown",
    },
)
BINARY_SUFFIXES = (".xlsx", ".parquet", ".arrow", ".feather")
"""The readers of all other types are given UTF-8, whatever the file was saved in."""
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
PROSE = (".txt", ".md", ".markdown")
READABLE = "JSONL, JSON, CSV, TSV, Parquet, Arrow, xlsx, text and Markdown, also under gzip or zstd"
DOCUMENTS: Table[Callable[[bytes, Callable[[str], None]], str]] = Table(
    f"{__package__}.documents",
    {
        ".md": "markdown:read_markdown",
        ".markdown": "markdown:read_markdown",
        ".txt": "markup:read_plain",
        ".html": "markup:read_html",
        ".htm": "markup:read_html",
        ".xhtml": "markup:read_html",
        ".pdf": "pdf:read_pdf",
        ".docx": "word:read_word",
    },
)
"""Each gives a document's text, and tells of the parts that it leaves out."""
OTHER_DOCUMENTS = (".doc", ".rtf", ".odt", ".pages", ".epub", ".ppt", ".pptx", ".odp", ".xls")
SAVE_AS = "Save it as .docx or PDF"


def is_document(name: str) -> bool:
    return type_suffix(name) in DOCUMENTS


def is_table(name: str) -> bool:
    """Among documents, such a file holds people's own rows."""
    return type_suffix(name) in READERS and not is_document(name)


def unreadable(what: str, remedy: str = "Export the rows as one of those.") -> BadFileError:
    return BadFileError(f"{what}. xtrain reads {READABLE}. {remedy}")


def type_suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix
