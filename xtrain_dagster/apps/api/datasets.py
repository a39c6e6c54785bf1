"""Registered data sets, which both dialects share."""

import errno
import itertools
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.sources import DatasetSource, download, source_at
from xtrain_dagster.apps.api.wire import conflict
from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.files import files_under, write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Stored
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.sources.local import is_data, is_visible, name_order
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, parse_json

Rows = list[dict[str, JsonValue]]
MOST_DATASETS = 1000
MOST_RECORD_BYTES = 1 << 16
RECORD, ROWS, INLINE = "dataset.json", "rows.jsonl", "data_url.txt"
HINTS = Hints(columns=("dialog", "chat_completion_input", "expected_answer"))


class Dataset(Stored):
    identifier: str
    purpose: str = "post-training/messages"
    uri: str | None = None
    """None for rows that came with the request. On disk, a data: URL has a file of its own."""
    columns: dict[str, str] = {}
    metadata: dict[str, JsonValue] = {}


class Datasets:
    def __init__(self, settings: ApiSettings) -> None:
        self.settings, self.root = settings, settings.home.root / "datasets"

    def add(self, dataset: Dataset, field: str, rows: Rows | None = None) -> None:
        """Adding the same one again does nothing, because the clients retry."""
        if dataset.uri is not None:
            source_at(dataset.uri, field, self.settings)
        inline = dataset.uri if (dataset.uri or "")[:5].lower() == "data:" else None
        record = dataset.model_copy(update={"uri": None}) if inline else dataset
        if len(record.model_dump_json()) > MOST_RECORD_BYTES:
            raise UsageError("A data set's URL, columns and metadata may hold 64 KiB together.")
        folder, draft = self._folder(dataset.identifier), self.root / f".{uuid.uuid4().hex}"
        if not folder.exists() and len(list(self.root.glob("dataset_*"))) >= MOST_DATASETS:
            raise UsageError(f"This server holds {MOST_DATASETS:,} data sets at most. Delete one.")
        try:
            record.write(draft / RECORD)
            if inline:
                write_atomically(draft / INLINE, inline)
            if rows is not None:
                write_atomically(draft / ROWS, "".join(json.dumps(row) + "\n" for row in rows))
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if any(not _same(file, folder / file.name) for file in draft.iterdir()):
                differs = f"The data set {dataset.identifier} exists, and differs. Delete it first."
                raise conflict(differs) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def get(self, identifier: str, field: str = "") -> Dataset:
        try:
            dataset = Dataset.read((folder := self._folder(identifier)) / RECORD)
            if (inline := folder / INLINE).exists():
                return dataset.model_copy(update={"uri": inline.read_bytes().decode()})
            return dataset
        except FileNotFoundError:
            missing = f"There is no data set {identifier:.200}. Register it first."
            raise UsageError(f"{field}: {missing}" if field else missing) from None

    def all(self) -> list[Dataset]:
        """Without their data: URLs."""
        found = []
        for folder in self.root.glob("dataset_*"):
            with suppress(FileNotFoundError):  # It is being deleted.
                found.append(Dataset.read(folder / RECORD))
        return sorted(found, key=lambda dataset: dataset.identifier)

    def delete(self, identifier: str) -> None:
        """Jobs have copies of their own."""
        self.get(identifier)
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder(identifier).rename(self.root / f".{uuid.uuid4().hex}"))

    def source(self, identifier: str, field: str) -> DatasetSource:
        """Checked again, for the server may have been restarted with fewer roots or hosts."""
        if (uri := self.get(identifier, field).uri) is not None:
            return source_at(uri, field, self.settings)
        return DatasetSource(field, stored=self._folder(identifier) / ROWS, suffix=".jsonl")

    def page(self, identifier: str, start: int, limit: int | None) -> tuple[Rows, bool]:
        """Rows, and whether more follow. A page is no larger than a request may be."""
        rows: Rows = []
        size = 0
        for row in itertools.islice(self._rows(identifier), start, None):
            if len(rows) == limit or size > self.settings.max_body_bytes:
                return rows, True
            rows.append(row)
            size += len(json.dumps(row))
        return rows, False

    def _rows(self, identifier: str) -> Iterator[dict[str, JsonValue]]:
        from xtrain_dagster.stages.data.readers.file import read_records

        for path in self._files(identifier):
            try:
                with path.open("rb", buffering=0) as file:
                    for line, record in read_records(file, path.name, HINTS):
                        yield _as_row(record, line)
            except BadFileError as error:
                raise UsageError(error.at(f"{identifier}: {path.name}")) from None
            except OSError as error:
                raise UsageError(f"{identifier}: {path.name}: {error.strerror}.") from None

    def _files(self, identifier: str) -> list[Path]:
        source = self.source(identifier, identifier)
        if source.path and source.path.is_dir():
            names = [path.relative_to(source.path).as_posix() for path in files_under(source.path)]
            read = [name for name in names if is_visible(name) and is_data(name, "conversation")]
            return [source.path / name for name in sorted(read, key=name_order)]
        if file := source.path or source.stored:
            return [file]
        if not (copy := self._folder(identifier) / f"copy{source.suffix}").exists():
            try:
                if source.url:
                    download(source.url, copy, identifier, self.settings)
                else:
                    write_atomically(copy, source.content or b"")
            except XtrainError as error:
                raise UsageError(str(error)) from None
        return [copy]

    def _folder(self, identifier: str) -> Path:
        return self.root / f"dataset_{hash_value(identifier)[:24]}"


def _as_row(record: object, line: int) -> dict[str, JsonValue]:
    try:
        if isinstance(record, BadRowError):
            raise record
        record = parse_json(record) if isinstance(record, str) else record
        row = to_jsonable_python(record, bytes_mode="base64", inf_nan_mode="null", fallback=str)
        json.dumps(row, ensure_ascii=False).encode()
    except BadRowError as error:
        raise BadFileError(str(error), line) from None
    except ValueError:
        raise BadFileError("its text is damaged", line) from None
    if not isinstance(row, dict):
        raise BadFileError("it is not an object with columns", line)
    return row


def _same(ours: Path, theirs: Path) -> bool:
    return theirs.is_file() and ours.read_bytes() == theirs.read_bytes()
