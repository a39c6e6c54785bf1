"""How a receipt names a file, folder or address, and where a rerun finds one that it hides."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.record import Stored
from xtrain_dagster.base.redaction import HIDDEN

LOCAL_PATHS = "paths.json"
_ABSOLUTE = re.compile(r"[/~\\]|[A-Za-z]:[/\\]|(file|local):/|[\w+.-]+:///")
_PLAIN_URL = re.compile(r"[\w+.-]+://[^/@?#]+(/[^?#;]*)?")


class LocalPaths(Stored):
    """The absolute paths that a receipt hides. They stay in the release, and are never sent."""

    paths: dict[str, str] = {}
    """By the recipe's dotted field, with a list's items counted from 0."""


def is_absolute(location: str) -> bool:
    return bool(_ABSOLUTE.match(location))


def public_location(location: str) -> str:
    """A relative path, Hub id or plain URL as it is. Of any other, only the last name."""
    if is_absolute(location):
        parts = re.split(r"[/\\]", location.rstrip("/\\"))
        last = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        return "/".join([HIDDEN, *parts[last:]])
    if "://" not in location or (_PLAIN_URL.fullmatch(location) and location.count("://") == 1):
        return location
    path = re.split("[?#;]", location)[0].rpartition("://")[2].partition("/")[2]
    return f"{HIDDEN}/{path.rstrip('/').rpartition('/')[2]}"


def last_name(location: str) -> str:
    """`public_location` without the mark of what is hidden."""
    return public_location(location).removeprefix(f"{HIDDEN}/")


def hidden_locations(listed: JsonValue, field: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted field whose location is hidden, with the name that is left of it."""
    if isinstance(listed, str) and listed.startswith(f"{HIDDEN}/"):
        yield field, listed.removeprefix(f"{HIDDEN}/")
    elif isinstance(listed, dict | list):
        for name, item in listed.items() if isinstance(listed, dict) else enumerate(listed):
            yield from hidden_locations(item, f"{field}.{name}".lstrip("."))


def local_paths(written: JsonValue, listed: JsonValue) -> LocalPaths:
    """No URL is among them, since its login or query is a secret."""
    paths = {}
    for field, _ in hidden_locations(listed):
        value = written
        for name in field.split("."):
            if isinstance(value, dict | list):
                value = value[int(name)] if isinstance(value, list) else value.get(name)
        if isinstance(value, str) and is_absolute(value):
            paths[field] = value
    return LocalPaths(paths=paths)


def find_local_paths(releases: Path, sha256: str | None) -> LocalPaths:
    """Those with the hash that a receipt signed, if one of these releases has them."""
    found = (path for path in releases.glob(f"*/{LOCAL_PATHS}") if hash_file(path) == sha256)
    return next(map(LocalPaths.read, found), LocalPaths())
