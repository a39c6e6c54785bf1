"""What shadowing writes of captured texts. It lies with the captures, and goes when they do."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home

FOLDER = "shadow"
ROW = re.compile(r'<tr data-at="([\d.]+)">')
"""A page has each request on a line of its own, which begins with the time of its capture."""


class ShadowFiles:
    def __init__(self, home: Home, recipe: str) -> None:
        self.folder = home.traffic / recipe / FOLDER

    def path(self, oldest: datetime, name: str) -> Path:
        """Named for the oldest capture in it, so that expiry need not open the others."""
        return self.folder / f"{int(oldest.timestamp())}-{name}"

    def find(self, name: str) -> Path | None:
        return next(self.folder.glob(f"*-{name}"), None)

    def expire(self, before: datetime, *, dry_run: bool) -> list[Path]:
        limit = before.timestamp()
        due = [path for path in sorted(self.folder.glob("*")) if _oldest(path) < limit]
        return [path for path in due if _clear(path, lambda at, _: at < limit, dry_run)]

    def erase(self, is_quoted: Callable[[str], bool], *, dry_run: bool) -> list[Path]:
        """Takes out each request whose line `is_quoted`. Kept answers go whole."""
        paths = sorted(self.folder.glob("*"))
        return [path for path in paths if _clear(path, lambda _, line: is_quoted(line), dry_run)]


def _oldest(path: Path) -> float:
    """What a kill has left has no time in its name, and may hold any capture of its day."""
    stamp = path.name.partition("-")[0]
    with suppress(FileNotFoundError):
        return int(stamp) if stamp.isdecimal() else path.stat().st_mtime
    return 0


def _clear(path: Path, goes: Callable[[float, str], bool], dry_run: bool) -> bool:
    """Whether the file changes. One that has no request left is removed."""
    try:
        is_page = path.suffix == ".html"
        lines = path.read_text("utf-8", errors="replace").split("\n") if is_page else []
    except FileNotFoundError:
        return False
    kept = [line for line in lines if not ((row := ROW.match(line)) and goes(float(row[1]), line))]
    has_rows = any(map(ROW.match, kept))
    if has_rows and len(kept) == len(lines):
        return False
    if dry_run:
        return True
    if has_rows:
        with suppress(OSError):  # Without room for the rest, all of it goes.
            write_atomically(path, "\n".join(kept))
            return True
    path.unlink(missing_ok=True)
    return True
