"""Files at an fsspec URL. Addresses and credentials come from the environment."""

import glob
import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from xtrain_dagster.data.sources.pinned import Found, Item
from xtrain_dagster.errors import UsageError, XtrainError, cause_of
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.pipeline.requirements import require_extra

CONTENT_TAGS = ("ETag", "etag", "md5Hash", "content_md5")
MD5 = re.compile(r"[0-9a-f]{32}(-\d+)?")
TIMES = ("LastModified", "last_modified", "mtime", "updated")


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def scan(url: str, field: str) -> list[Found]:
    if re.match(r"[^/]*//[^/]*:[^/]*@", url):
        raise UsageError(f"{field} holds a password. Give credentials through the environment.")
    if url.startswith(("s3://", "s3a://")):
        require_extra("s3fs", "s3", f"{field} at s3://")
    with _explained(f"{field}: cannot list {url}"):
        files, path = _connect(url)
        if is_glob := glob.has_magic(path):
            root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
            found = files.glob(path, detail=True)
        elif files.isfile(path):
            root, found = path.rpartition("/")[0], {path: files.info(path)}
        else:
            files.ls(path)  # Unlike `find`, it says when access is refused.
            root, found = path.rstrip("/"), files.find(path, detail=True)
        if not found:
            raise UsageError(f"{field}: {url} {'matches' if is_glob else 'holds'} no file.")
        return [
            Found(
                name=name.removeprefix(root).lstrip("/"),
                location=files.unstrip_protocol(name),
                bytes=info.get("size") or 0,
                modified=_modified(info),
                stamp=_stamp(files, name, info),
                chosen=name == path,
            )
            for name, info in found.items()
            if info["type"] == "file" and not name.endswith("/")
        ]


@contextmanager
def open_file(item: Item, changed: XtrainError) -> Iterator[Any]:
    with _explained(f"Cannot read {item.location}"), ExitStack() as stack:
        files, path = _connect(item.location)
        if _stamp(files, path, files.info(path)) != item.digest:
            raise changed
        if item.location.startswith(("http:", "https:")):  # Not every server sends ranges.
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with files.open(path, "rb", block_size=0) as remote:
                shutil.copyfileobj(remote, file)
            file.seek(0)
        else:
            file = stack.enter_context(files.open(path, "rb", block_size=8 << 20))
        opened = stack.pop_all()
    with opened:
        yield file


def _connect(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    return url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)


@contextmanager
def _explained(attempt: str) -> Iterator[None]:
    try:
        yield
    except XtrainError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{attempt}: it does not exist. Check the path.") from None
    except Exception as error:  # Each storage library has errors of its own.
        cause = cause_of(error)
        raise UsageError(f"{attempt}: {cause}. Check the address and the credentials.") from None


def _stamp(files: Any, path: str, info: dict[str, Any]) -> str:
    """It keys the parsed rows, so two files may share it only if they share their bytes."""
    tag = next((str(info[name]).strip('"') for name in CONTENT_TAGS if info.get(name)), "")
    if MD5.fullmatch(tag):
        return f"{info.get('size')}:{tag}"
    if mark := tag or _modified(info):
        return hash_value([files.unstrip_protocol(path), info.get("size"), mark])
    digest = hashlib.sha256()
    with files.open(path, "rb", block_size=0) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _modified(info: dict[str, Any]) -> float | None:
    value = next((info[name] for name in TIMES if info.get(name)), None)
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    return value.timestamp() if isinstance(value, datetime) else value
