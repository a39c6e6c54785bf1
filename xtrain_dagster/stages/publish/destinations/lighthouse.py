"""Lighthouse: the published copy as one IPFS folder."""

import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import httpx2
from pydantic import JsonValue

from xtrain_dagster.base.cid import Cid, folder_cid
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.delivery import Delivery
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Parcel, Publisher
from xtrain_dagster.stages.publish.wire import SendError, call, json_object, require_url, route_of

MAX_BYTES = 24 * 10**9
PIECE_BYTES = 1 << 20
SLOWEST_STORING = 10**7
"""Bytes a second. It answers only when it has stored the whole upload."""


class LighthousePublisher(Publisher):
    name = "lighthouse"
    after = ("hf",)
    repeatable = True  # The same content is the same CID.
    _cid: str | None = None

    @property
    def address(self) -> str:
        return route_of(self.recipe.publish.lighthouse, "LIGHTHOUSE_BASE_URL")

    @property
    def gateway(self) -> str | None:
        """The default one knows nothing of what was uploaded to another server."""
        settings = self.recipe.publish.lighthouse
        is_usual = self.address == type(settings)().api_url
        return settings.gateway if is_usual or "gateway" in settings.model_fields_set else None

    def describe(self) -> str:
        return "weights, receipt and card, public for good"

    def check(self) -> None:
        require_url(self.address, "publish.lighthouse.api_url")
        require_url(self.recipe.publish.lighthouse.gateway, "publish.lighthouse.gateway")
        self.bearer(self.recipe.publish.lighthouse.api_key_env)

    def why_withheld(self, parcel: Parcel | None) -> str | None:
        hub, copies = self.recipe.publish.hf, self._on_the_hub(parcel) if parcel else []
        if (hub and hub.private) or any(copy.private for copy in copies):
            return "the model is private or gated on the Hub, and all on IPFS is public"
        return None

    def request(self, parcel: Parcel) -> JsonValue:
        return parcel.release.receipt

    def look(self, parcel: Parcel, doubtful: Delivery | None) -> Arrived | Absent | None:
        self._require_public(parcel)
        if not doubtful or not self.gateway:
            return None
        cid = self.cid(parcel)
        url = f"{self.gateway.rstrip('/').removesuffix('/ipfs')}/ipfs/{cid}?format=raw"
        try:
            block = call("GET", url, self.timeout).content
        except SendError:  # A gateway also answers for what it lacks by never answering.
            return None
        # A folder's own block is stored last.
        return Arrived({"Hash": cid, "seen_at": url}, cid) if Cid.parse(cid).names(block) else None

    def send(self, parcel: Parcel, reporter: Reporter) -> Arrived:
        form = Form(f"{parcel.release.recipe}-{parcel.release.number}", parcel.files, reporter)
        if form.length > MAX_BYTES:
            raise SendError(
                f"the release has {form.length / 1e9:.1f} GB, and Lighthouse takes 24. Quantize "
                "it, or remove publish.lighthouse."
            )
        cid, headers = self.cid(parcel), self.bearer(self.recipe.publish.lighthouse.api_key_env)
        response = call(
            "POST",
            str(httpx2.URL(self.address).copy_merge_params({"cid-version": 1})),
            httpx2.Timeout(self.timeout, read=self.timeout + form.length / SLOWEST_STORING),
            content=form.pieces(),
            headers=headers | form.headers,
        )
        root = _last_entry(response.text)
        if root.get("Name") not in (form.root, "") and root["Hash"] != cid:
            raise SendError("its answer ended before the folder's CID", True, unanswered=True)
        if root["Hash"] != cid:
            raise SendError(f"it gave the CID {root['Hash']}, and these files have {cid}")
        return Arrived(root, cid)

    def cid(self, parcel: Parcel) -> str:
        self._cid = self._cid or folder_cid(parcel.files)
        return self._cid

    def _on_the_hub(self, parcel: Parcel) -> list[Delivery]:
        """Leaving `publish.hf` out of the recipe does not make these weights public."""
        copies, weights = [parcel.release.destinations.get("hf")], parcel.release.weights
        if not self.recipe.publish.hf:
            copies += [sent for old, sent in parcel.earlier("hf") if old.weights == weights]
        return [copy for copy in copies if copy]

    def _require_public(self, parcel: Parcel) -> None:
        """Asked anew and without a token, because the upload to the Hub may be long past."""
        for url in {copy.where for copy in self._on_the_hub(parcel) if copy.where}:
            hub, owner, name = url.rsplit("/", 2)
            try:
                info = json_object(call("GET", f"{hub}/api/models/{owner}/{name}", self.timeout))
            except SendError as error:
                if error.transient:
                    raise
                info = {}
            if info.get("private") is not False or info.get("gated"):
                raise SendError(
                    f"{owner}/{name} is no longer open to all on the Hub, so it was not mirrored. "
                    "Make it public, or remove publish.lighthouse."
                )


def _last_entry(answer: str) -> dict[str, JsonValue]:
    """Of one object, a list of them, or one a line."""
    for text in (answer, answer.strip().rpartition("\n")[2]):
        try:
            entries = json.loads(text)
        except ValueError:
            continue
        entry = entries[-1] if isinstance(entries, list) and entries else entries
        if isinstance(entry, dict) and "Hash" in entry:
            return entry
    raise SendError("its answer names no CID", transient=True, unanswered=True)


class Form:
    """A multipart body that is read from disk as it is sent."""

    def __init__(self, root: str, files: Mapping[str, Path], reporter: Reporter) -> None:
        boundary = uuid.uuid4().hex
        self.root, self.reporter, self.end = root, reporter, f"--{boundary}--\r\n".encode()
        self.parts = {
            (
                f"--{boundary}\r\nContent-Type: application/octet-stream\r\n"
                f'Content-Disposition: form-data; name="file"; filename="{root}/{quote(name)}"'
                "\r\n\r\n"
            ).encode(): files[name]
            # A folder's files must follow one another.
            for name in sorted(files, key=lambda name: name.split("/"))
        }
        sizes = (len(head) + path.stat().st_size + 2 for head, path in self.parts.items())
        self.length = sum(sizes) + len(self.end)
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(self.length),
        }

    def pieces(self) -> Iterator[bytes]:
        sent = 0
        for head, path in self.parts.items():
            yield head
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    yield piece
                    sent += len(piece)
                    self.reporter.progress(sent, self.length, "bytes to Lighthouse")
            yield b"\r\n"
        yield self.end
