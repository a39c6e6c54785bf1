"""Which files a request may name, and which hosts."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.errors import UsageError

MOST_FILES = 10_000
LONGEST_PATH = 4096
PORTS = {"http": 80, "https": 443}


def allowed_root(given: Path) -> Path:
    if not (root := Path(os.path.realpath(given.expanduser()))).is_dir():
        raise UsageError(f"--allow-root {given}: no such folder.")
    return root


def allowed_host(given: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{given}")
        if parts.hostname and parts.netloc == given and not {"@", "*"} & set(given):
            return httpx2.URL(f"http://{given}").host, parts.port
    except (ValueError, httpx2.InvalidURL):
        pass
    raise UsageError(f"--allow-host {given}: expected a host or host:port, as in huggingface.co.")


def path_in_url(url: str, field: str) -> Path:
    host, slash, path = url[len("file://") :].partition("/")
    if host not in ("", "localhost") or not slash:
        raise UsageError(f"{field}: a file URL names a whole path, as in file:///data/rows.jsonl.")
    return Path(slash + unquote(path))


def real_path(path: Path, field: str) -> Path:
    with suppress(OSError, ValueError):
        if len(str(path)) <= LONGEST_PATH:
            return Path(os.path.realpath(path))
    raise UsageError(f"{field}: that is not a path.")


def is_allowed(real: Path, settings: ApiSettings) -> bool:
    """Under a root, and neither hidden there, as `.env` is, nor part of xtrain's own state."""
    return not real.is_relative_to(settings.home.root) and any(
        not any(part.startswith(".") for part in real.relative_to(root).parts)
        for root in settings.roots
        if real.is_relative_to(root)
    )


def check_path(path: Path, field: str, settings: ApiSettings) -> Path:
    """The real path. What is refused is refused alike whether it exists or not."""
    if not is_allowed(real := real_path(path, field), settings):
        raise UsageError(
            f"{field}: {path!s:.200} is not under a folder that this server may read. "
            "Its operator can add one with --allow-root."
        )
    if os.path.isdir(real):
        _check_folder(real, field, settings)
    elif not os.path.isfile(real):
        raise UsageError(f"{field}: there is no file or folder {path!s:.200} on the server.")
    return real


def is_allowed_url(url: httpx2.URL, settings: ApiSettings) -> bool:
    return url.scheme in PORTS and any(
        url.host == host and port in (None, url.port or PORTS[url.scheme])
        for host, port in settings.hosts
    )


def check_url(given: str | httpx2.URL, field: str, settings: ApiSettings) -> httpx2.URL:
    """Parsed by the library that will fetch it, so that the two cannot disagree on its host."""
    try:
        url = httpx2.URL(given)
        host = url.host
    except (ValueError, httpx2.InvalidURL):
        raise UsageError(f"{field}: that is not a URL.") from None
    if url.userinfo:
        raise UsageError(f"{field}: a URL may hold no user or password. Use a signed URL.")
    if url.scheme not in PORTS or not host or not 0 <= (url.port or 0) < 2**16:
        raise UsageError(f"{field}: expected a URL that begins with http:// or https://.")
    if not is_allowed_url(url, settings):
        raise UsageError(
            f"{field}: this server may not contact {url.netloc.decode()}. "
            "Its operator can allow that with --allow-host."
        )
    return url


def _check_folder(folder: Path, field: str, settings: ApiSettings) -> None:
    """Whatever reads a folder follows its links."""
    waiting, seen, count = [folder], {folder}, 0
    while waiting:
        try:
            children = [each for each in waiting.pop().iterdir() if not each.name.startswith(".")]
        except OSError as error:
            raise UsageError(f"{field}: cannot read {folder}: {error.strerror}.") from None
        if (count := count + len(children)) > MOST_FILES:
            raise UsageError(f"{field}: {folder} holds more than {MOST_FILES:,} files.")
        for child in children:
            real = real_path(child, field) if child.is_symlink() else child
            if not is_allowed(real, settings):
                raise UsageError(f"{field}: {child} leads out of what this server may read.")
            if os.path.isdir(real) and real not in seen:
                seen.add(real)
                waiting.append(real)
