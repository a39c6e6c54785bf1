"""Where a data set's rows are: in the request, in the server's files, or at a URL."""

import base64
import dataclasses
import io
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Event
from typing import BinaryIO
from urllib.parse import unquote_to_bytes

import httpx2

from xtrain_dagster.apps.api.guards import check_path, check_url, path_in_url
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.base.errors import UsageError, service_failure
from xtrain_dagster.base.files import link_file, replacing
from xtrain_dagster.stages.data.readers.suffixes import READERS, type_suffix

MOST_REDIRECTS = 5
SILENCE_SECONDS = 30
DOWNLOAD_SECONDS = 1800
CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
TABLES = {"text/csv": ".csv", "text/tab-separated-values": ".tsv"}


@dataclasses.dataclass(frozen=True)
class DatasetSource:
    """One of `path`, `url`, `content` and `stored` is set. Each has passed its guard."""

    field: str = dataclasses.field(compare=False)
    """The request field that names it."""
    path: Path | None = None
    """A file or folder under an allowed root, which is read where it is."""
    url: str | None = None
    content: bytes | None = None
    stored: Path | None = None
    """The rows of a registered data set."""
    suffix: str = ""
    """Without one, the reader goes by the first bytes."""

    def put(self, target: Path) -> None:
        """Give a job its own copy of what came with a request."""
        if self.stored:
            link_file(self.stored, target)
        elif self.content is not None:
            target.write_bytes(self.content)


def source_at(uri: str, field: str, settings: ApiSettings) -> DatasetSource:
    scheme = uri.partition(":")[0].lower()
    if scheme == "file" and uri[4:7] == "://":
        return DatasetSource(field, path=check_path(path_in_url(uri, field), field, settings))
    if scheme == "data":
        return _inline(uri, field, settings)
    if scheme in ("http", "https"):
        url = check_url(uri, field, settings)
        suffix = type_suffix(PurePosixPath(url.path).name or "rows")
        return DatasetSource(field, url=str(url), suffix=suffix if suffix in READERS else "")
    if scheme == "huggingface":
        raise UsageError(
            f"{field}: huggingface:// is not supported, because its download could not be held to "
            "this server's limits. Give the https:// URL of the data set's file."
        )
    raise UsageError(
        f"{field}: expected a URL that begins with file://, data:, http:// or https://."
    )


def download(
    url: str, target: Path, field: str, settings: ApiSettings, stop: Event | None = None
) -> None:
    """Raises a TransientError for a fault that may go away."""
    stop, stopped = stop or Event(), UsageError(f"{field}: the download was stopped.")
    if stop.is_set():
        raise stopped
    try:
        with replacing(target) as file, _reply(url, field, settings) as reply:
            for chunk in _limited(reply, field, settings.max_download_bytes):
                if stop.is_set():
                    raise stopped
                file.write(chunk)
            file.flush()
            with open(file.name, "rb") as fetched:
                _limit_unpacked(fetched, field, settings)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        # The error's own text would repeat the URL, whose query may be a signature.
        cause = type(error).__name__
        if isinstance(error, httpx2.HTTPStatusError):
            cause = f"the server answered {error.response.status_code}"
        what = f"{field}: cannot download it from {httpx2.URL(url).host}: {cause}."
        raise service_failure(error, what) from None


@contextmanager
def _reply(given: str, field: str, settings: ApiSettings) -> Iterator[httpx2.Response]:
    """Follows redirects itself, because each host must be allowed."""
    url = check_url(given, field, settings)
    # Raw bytes are what the limit counts, and the readers unpack gzip by themselves.
    with httpx2.Client(timeout=SILENCE_SECONDS, headers={"accept-encoding": "identity"}) as web:
        for _ in range(MOST_REDIRECTS + 1):
            with web.stream("GET", url, follow_redirects=False) as reply:
                if not reply.next_request:
                    yield reply.raise_for_status()
                    return
                url = check_url(reply.next_request.url, f"{field}, after a redirect", settings)
    raise UsageError(f"{field}: the URL redirects more than {MOST_REDIRECTS} times.")


def _limited(reply: httpx2.Response, field: str, limit: int) -> Iterator[bytes]:
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    too_large = UsageError(f"{field}: this server downloads {limit / 2**20:,.4g} MiB at most.")
    if (size := reply.headers.get("content-length", "")).isdecimal() and int(size) > limit:
        raise too_large
    for chunk in reply.iter_raw():
        if reply.num_bytes_downloaded > limit:
            raise too_large
        if time.monotonic() > deadline:
            raise UsageError(f"{field}: a download may take {DOWNLOAD_SECONDS} seconds.")
        yield chunk


def _limit_unpacked(file: BinaryIO, field: str, settings: ApiSettings) -> None:
    """The readers unpack what they are given. A damaged file is theirs to report."""
    magic, size, limit = file.read(4), 0, settings.max_download_bytes
    file.seek(0)
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if magic.startswith(b"PK"):
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        elif codec := next((c for start, c in CODECS.items() if magic.startswith(start)), None):
            import pyarrow as pa

            stream = pa.CompressedInputStream(file, codec)
            while size <= limit and (chunk := stream.read(1 << 20)):
                size += len(chunk)
    if size > limit:
        raise UsageError(f"{field}: unpacked, it may hold {limit / 2**20:,.4g} MiB at most.")


def _inline(uri: str, field: str, settings: ApiSettings) -> DatasetSource:
    header, comma, payload = uri[len("data:") :].partition(",")
    media_type, *options = header.lower().split(";")
    content = unquote_to_bytes(payload)
    try:
        if "base64" in options:
            content = base64.b64decode(b"".join(content.split()) + b"==", altchars=b"-_")
    except ValueError:
        raise UsageError(f"{field}: the data: URL is not valid base64.") from None
    if not comma or not content:
        raise UsageError(f"{field}: the data: URL is empty. Its rows go after a comma.")
    _limit_unpacked(io.BytesIO(content), field, settings)
    return DatasetSource(field, content=content, suffix=TABLES.get(media_type, ""))
