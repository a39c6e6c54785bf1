"""File operations that leave a whole result or none."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def link_file(source: str | Path, target: str | Path) -> None:
    """Hard-link an immutable file, or copy it where the file system cannot."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=link_file, dirs_exist_ok=True)


def discard(path: Path, trash: Path) -> None:
    """A folder leaves by one rename, so that no half of it is ever seen. Empty `trash` after."""
    with suppress(FileNotFoundError):
        if not path.is_dir():
            return path.unlink()
        try:
            trash.mkdir(parents=True, exist_ok=True)
            path.rename(trash / uuid.uuid4().hex)
        except OSError:  # A full disk, or a folder on another one.
            shutil.rmtree(path)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def whole_lines(path: Path, offset: int) -> bytes:
    """From that byte on, without a last line that another process is still writing."""
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read()
    return content[: content.rfind(b"\n") + 1]
