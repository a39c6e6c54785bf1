"""The output file: what is refused up front, and writing it whole."""

import glob
import gzip
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import replacing
from xtrain_dagster.pipeline.predict.writers.rows import Rows
from xtrain_dagster.pipeline.predict.writers.table import WRITERS
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.predict import why_no_format
from xtrain_dagster.stages.data.readers.suffixes import type_suffix
from xtrain_dagster.stages.data.sources.pinned import Found

SHEET_ROWS, SHEET_COLUMNS = 1_048_576, 16_384


def check_output(output: Path) -> None:
    if problem := why_no_format(output.name):
        raise UsageError(f"{output}: {problem}.")
    if not output.parent.is_dir():
        raise UsageError(f"{output}: there is no folder {output.parent}. Create it first.")
    if output.exists() and not output.is_file():
        raise UsageError(f"{output} is there, and is not a file. Choose another name.")


def is_among(output: Path, path: str, file: RecipeFile, files: Sequence[Found] = ()) -> bool:
    """Whether it is one of the `files` that `path` names, or would be once it is written."""
    if output.resolve().is_relative_to(file.resolve(path).resolve()):
        return True
    pattern, bases = Path(path).expanduser(), [file.path.parent]
    if not any(glob.iglob(str(pattern), root_dir=file.path.parent, recursive=True)):
        bases.append(Path.cwd())
    parts = pattern.parts
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    for base in bases:
        root = base.joinpath(*parts[:fixed]).resolve()
        # A link may lie among the matches, or lead to them.
        for place in (output.resolve(), Path(os.path.abspath(output))):
            if place.is_relative_to(root) and _matches(
                place.relative_to(root).parts, parts[fixed:]
            ):
                return True
    on_disk = filter(Path.exists, (Path(each.location) for each in files))
    return output.exists() and any(map(output.samefile, on_disk))


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """A folder that matches is read with all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def check_size(output: Path, rows: int, columns: int) -> None:
    if type_suffix(output.name) == ".xlsx" and (rows >= SHEET_ROWS or columns > SHEET_COLUMNS):
        raise UsageError(
            f"{output}: a sheet holds {SHEET_ROWS - 1:,} rows under its header and "
            f"{SHEET_COLUMNS:,} columns, and these are {rows:,} and {columns:,}. Write .csv or "
            ".parquet instead."
        )


def write_output(output: Path, rows: Rows) -> list[str]:
    """Gives notices. Call it with the journal's lock held."""
    target = output.resolve()  # A link stays one.
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}.tmp"):
        left.unlink(missing_ok=True)  # by a run that was killed here
    with replacing(target) as file:
        if target.exists():
            shutil.copymode(target, file.name)
        with _compressed(file, output.suffix.lower()) as stream:
            return WRITERS[type_suffix(output.name)](stream, rows)


@contextmanager
def _compressed(file: BinaryIO, suffix: str) -> Iterator[Any]:
    if suffix == ".gz":  # Without a name and a time, the same rows give the same bytes.
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as stream:
            yield stream
    elif suffix == ".zst":  # Arrow closes what it is given.
        with pa.CompressedOutputStream(io.FileIO(file.fileno(), "w", False), "zstd") as stream:
            yield stream
    else:
        yield file
