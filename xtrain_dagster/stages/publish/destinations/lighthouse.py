"""Lighthouse: the published copy as one IPFS folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast
from urllib.parse import quote

import httpx2
from pydantic import JsonValue

from xtrain_dagster.base.cid import Cid, folder_cid
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.stages.publish.destinations.service import HttpPublisher
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing
from xtrain_dagster.stages.publish.wire import (
    SendError,
    call,
    json_object,
    require_url,
    with_progress,
)

MAX_BYTES = 24 * 10**9
SLOWEST_STORING = 10**7
"""Bytes a second. It answers only when it has stored the whole upload."""


class LighthousePublisher(HttpPublisher):
    name = section = "lighthouse"
    server_variable = "LIGHTHOUSE_BASE_URL"
    after = ("hf",)
    repeatable = True  # The same content is the same CID.
    _cid: str | None = None

    @property
    def gateway(self) -> str | None:
        """The default one knows nothing of what was uploaded to another server."""
        settings = self.recipe.publish.lighthouse
        is_usual = self.address == type(settings)().api_url
        return settings.gateway if is_usual or "gateway" in settings.model_fields_set else None

    def describe(self) -> str:
        return "weights, receipt and card, public for good"

    def check(self) -> None:
        super().check()
        require_url(self.recipe.publish.lighthouse.gateway, "publish.lighthouse.gateway")

    def why_withheld(self, outgoing: Outgoing | None) -> str | None:
        hub, copies = self.recipe.publish.hf, self._on_the_hub(outgoing) if outgoing else []
        if (hub and hub.private) or any(copy.private for copy in copies):
            return "the model is private or gated on the Hub, and all on IPFS is public"
        return None

    def request(self, outgoing: Outgoing) -> JsonValue:
        return outgoing.release.receipt

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Arrived | Absent | None:
        self._require_public(outgoing)
        if not doubtful or not self.gateway:
            return None
        cid = self.cid(outgoing)
        url = f"{self.gateway.rstrip('/').removesuffix('/ipfs')}/ipfs/{cid}?format=raw"
        try:
            block = call("GET", url, self.timeout).content
        except SendError:  # A gateway also answers for what it lacks by never answering.
            return None
        # A folder's own block is stored last.
        return Arrived({"Hash": cid, "seen_at": url}, cid) if Cid.parse(cid).names(block) else None

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        folder = f"{outgoing.release.recipe}-{outgoing.release.number}"
        url = str(httpx2.URL(self.address).copy_merge_params({"cid-version": 1}))
        with upload_form(url, folder, outgoing.files) as form:
            size = int(form.headers["Content-Length"])
            if size > MAX_BYTES:
                raise SendError(
                    f"the release has {size / 1e9:.1f} GB, and Lighthouse takes 24. Quantize it, "
                    "or remove publish.lighthouse."
                )
            cid, headers = self.cid(outgoing), {**form.headers, **self.headers()}
            timeout = httpx2.Timeout(self.timeout, read=self.timeout + size / SLOWEST_STORING)
            body = with_progress(cast(Iterable[bytes], form.stream), size, reporter, "Lighthouse")
            response = call("POST", url, timeout, content=body, headers=headers)
        root = _last_entry(response.text)
        if root.get("Name") not in (folder, "") and root["Hash"] != cid:
            raise SendError("its answer ended before the folder's CID", True, unanswered=True)
        if root["Hash"] != cid:
            raise SendError(f"it gave the CID {root['Hash']}, and these files have {cid}")
        return Arrived(root, cid)

    def cid(self, outgoing: Outgoing) -> str:
        self._cid = self._cid or folder_cid(outgoing.files)
        return self._cid

    def _on_the_hub(self, outgoing: Outgoing) -> list[Delivery]:
        """Leaving `publish.hf` out of the recipe does not make these weights public."""
        copies, weights = [outgoing.release.destinations.get("hf")], outgoing.release.weights
        if not self.recipe.publish.hf:
            copies += [sent for old, sent in outgoing.earlier("hf") if old.weights == weights]
        return [copy for copy in copies if copy]

    def _require_public(self, outgoing: Outgoing) -> None:
        """Asked anew and without a token, because the upload to the Hub may be long past."""
        for url in {copy.where for copy in self._on_the_hub(outgoing) if copy.where}:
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


@contextmanager
def upload_form(url: str, folder: str, files: Mapping[str, Path]) -> Iterator[httpx2.Request]:
    """A multipart request, whose body is read from disk as it is sent."""
    with ExitStack() as opened:
        parts = []
        # A folder's files must follow one another.
        for name in sorted(files, key=lambda name: name.split("/")):
            file = opened.enter_context(files[name].open("rb"))
            parts.append(("file", (f"{folder}/{quote(name)}", file, "application/octet-stream")))
        yield httpx2.Request("POST", url, files=parts)
