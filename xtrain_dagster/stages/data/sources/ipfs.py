"""A CID through a gateway. The gateway is not trusted: every block is checked against its hash."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import closing

from xtrain_dagster.base.cid import DIRECTORY, IDENTITY, SHARDED_DIRECTORY, Cid, Node, decode_node
from xtrain_dagster.base.errors import StageError, UsageError, cause_of, service_failure
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.retrying import TRANSFER, TooSoonError, status_of
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.sources import urls
from xtrain_dagster.stages.data.sources.local import is_data, is_visible, name_order, not_read
from xtrain_dagster.stages.data.sources.pinned import Listing, SourceFile, Wanted
from xtrain_dagster.store.store import Store

FIELDS = ("cid", "path", "hf_id", "gateway", "split", "sample_by")
MAX_BLOCK_BYTES = 4 << 20
FOLDERS = (DIRECTORY, SHARDED_DIRECTORY)


def pin(spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
    """The files under the CID. A CID never changes, so the gateway is asked only once."""
    root, inner = _address(spec, field)
    memo = invocation.store.cache_folder("ipfs") / f"v1-{root}.json"
    if not memo.exists():
        with closing(_Gateway(spec.gateway)) as gateway:
            write_atomically(memo, Listing(items=tuple(gateway.files(root, ""))).model_dump_json())
    items = Listing.model_validate_json(memo.read_bytes()).items
    chosen = [each for each in items if each.name == inner]
    notices = []
    if not chosen:
        inside = [each for each in items if not inner or each.name.startswith(f"{inner}/")]
        chosen = [each for each in inside if is_visible(each.name) and is_data(each.name, kind)]
        read = {each.name for each in chosen}
        others = [each.name for each in inside if is_visible(each.name) and each.name not in read]
        notices = not_read(others, field, kind)
    if not chosen:
        raise UsageError(f"{field}: {root}/{inner} holds no data file.")
    named = [each.model_copy(update={"name": each.name or str(root)}) for each in chosen]
    named.sort(key=lambda each: name_order(each.name))
    return Listing(items=tuple(named), notices=tuple(notices))


def stamp(spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
    return [*map(str, _address(spec, field))]


def records(item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records:
    from xtrain_dagster.stages.data.readers.file import read_records

    with tempfile.TemporaryFile(buffering=0, dir=store.cache_folder("ipfs")) as file:
        with closing(_Gateway(spec.gateway)) as gateway:
            file.writelines(gateway.chunks(Cid.parse(item.digest)))
        file.seek(0)
        yield from read_records(file, item.name, hints)


def _address(spec: Source, field: str) -> tuple[Cid, str]:
    """The CID, and the path within it."""
    given = (spec.cid or spec.path or spec.hf_id).strip()
    if not given:
        raise UsageError(f"{field}: source lighthouse needs the CID of the data.")
    if "?" in given:
        raise UsageError(
            f"{field} holds a query. Give the CID alone, and the rest in data.gateway."
        )
    text, _, inner = re.sub(r"^(ipfs:/+|.*?/ipfs/)", "", urls.bare(given)).partition("/")
    try:
        return Cid.parse(text), inner.strip("/")
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{field}: {text} is not a CID that xtrain reads: {error}.") from None


class _Gateway:
    def __init__(self, address: str) -> None:
        import httpx2

        self.given = address
        self.address = urls.bare(address).rstrip("/").removesuffix("/ipfs")
        self.failures = (httpx2.HTTPError, httpx2.InvalidURL, TooSoonError)
        accept = {"Accept": "application/vnd.ipld.raw"}
        self.client = httpx2.Client(headers=accept, timeout=60, follow_redirects=True)

    def close(self) -> None:
        self.client.close()

    def files(self, cid: Cid, name: str) -> Iterator[SourceFile]:
        node = self._node(cid)
        if node.type not in FOLDERS:
            yield SourceFile(name=name, location=f"ipfs://{cid}", digest=str(cid), bytes=node.size)
            return
        for label, child in node.links:
            yield from self.files(child, f"{name}/{label[node.prefix :]}".strip("/"))

    def chunks(self, cid: Cid) -> Iterator[bytes]:
        node = self._node(cid)
        yield node.data
        for _, child in node.links:
            yield from self.chunks(child)

    def _node(self, cid: Cid) -> Node:
        if cid.hash_code == IDENTITY:
            block = cid.digest
        elif not cid.names(block := self._block(cid)):
            raise StageError(
                f"What {self.address} sent for {cid} does not match that CID, so it was not used. "
                "Set data.gateway to another gateway."
            )
        try:
            return decode_node(cid, block)
        except ValueError as error:
            raise UsageError(f"Cannot read {cid}: {error}.") from None

    def _block(self, cid: Cid) -> bytes:
        url = urls.with_credentials(f"{self.address}/ipfs/{cid}", self.given)
        url += "&format=raw" if urls.query_of(url) else "?format=raw"

        def fetch() -> bytes:
            with self.client.stream("GET", url) as answer:
                return next(answer.raise_for_status().iter_bytes(MAX_BLOCK_BYTES + 1), b"")

        try:
            return TRANSFER.call(fetch, self.address)
        except self.failures as error:
            status = status_of(error)
            cause = f"HTTP {status}" if status else urls.without_credentials(cause_of(error), url)
            what = f"{self.address} did not give {cid} ({cause})."
            failure = service_failure(error, what, "Check data.cid and data.gateway.", StageError)
        raise failure  # Out here, so that no cause that quotes the URL goes along.
