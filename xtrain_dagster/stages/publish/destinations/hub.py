"""The Hugging Face Hub: one commit holds the weights, the adapter, the receipt and the card."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2
from huggingface_hub import constants, errors, get_session, get_token, set_client_factory
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.recipe.release import HuggingFace
from xtrain_dagster.releases.envelope import Envelope
from xtrain_dagster.releases.receipt import read_receipt, receipt_in
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.publish.publisher import Arrived, Outgoing, Publisher
from xtrain_dagster.stages.publish.wire import SendError, require_url, status_error, transport_error
from xtrain_dagster.stages.receipt.contents import ADDED_BY_THE_HUB, published_names

if TYPE_CHECKING:
    from huggingface_hub import HfApi

# These would be loaded in place of the release's own, or on top of them.
OTHER_WEIGHTS = (
    *("model*.safetensors*", "pytorch_model*", "adapter_config.json", "adapter_model.*"),
    GGUF,
)
BRANCH_MOVED = 412


class Hub(Publisher):
    name = "hf"
    repeatable = True  # The client leaves out each file that the repository already has.
    holds_one = True

    @property
    def settings(self) -> HuggingFace:
        assert self.recipe.publish.hf is not None, "the recipe names it"
        return self.recipe.publish.hf

    @property
    def endpoint(self) -> str:
        return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")

    @property
    def address(self) -> str:
        return f"{self.endpoint}/{self.settings.repo}"

    def describe(self) -> str:
        visibility = {None: "private if the repository is new", True: "private", False: "public"}
        return f"weights, receipt and card, {visibility[self.settings.private]}"

    def check(self) -> None:
        try:
            validate_repo_id(self.settings.repo)
        except errors.HFValidationError:
            raise UsageError(
                f"publish.hf.repo: {self.settings.repo} is no repository's name. Use owner/name, "
                "of letters, digits, dots, dashes and underscores."
            ) from None
        if constants.is_offline_mode():
            raise UsageError("Sending to hf cannot work while HF_HUB_OFFLINE is set.")
        require_url(self.endpoint, "HF_ENDPOINT")
        self._token()

    def request(self, outgoing: Outgoing) -> JsonValue:
        return [outgoing.release.receipt, self.settings.private]

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api, files = HfApi(endpoint=self.endpoint, token=self._token()), outgoing.files
        with self._client():
            wanted = self.settings.private
            # For a repository that exists, this call changes nothing.
            private = wanted is not False
            repo = api.create_repo(self.settings.repo, private=private, exist_ok=True).repo_id
            info = api.model_info(repo, timeout=self.timeout)
            if wanted and info.private is not True:
                raise SendError(
                    f"{repo} is public, and publish.hf.private is true, so nothing was uploaded. "
                    "Make it private on the Hub, or name another repository."
                )
            held = {each.rfilename for each in info.siblings or ()}
            if RECEIPT in held or info.siblings is None:
                self._require_own_receipt(api, repo, info.sha, outgoing)
            others = held - {*files, *ADDED_BY_THE_HUB}
            stale = self._stale(outgoing, others)
            commit = api.create_commit(
                repo,
                [
                    *(CommitOperationAdd(name, path) for name, path in files.items()),
                    *map(CommitOperationDelete, sorted(stale)),
                ],
                commit_message=f"Release {outgoing.release.number} of {self.recipe.meta.run_name}",
                commit_description=f"Receipt sha256:{outgoing.release.receipt}",
                # Should an earlier try or another home be sending too, only one of the two lands.
                parent_commit=info.sha,
            )
        notices = []
        if info.private and wanted is False:
            notices.append(f"publish.hf.private: false did not apply, because {repo} is private.")
        if foreign := ", ".join(sorted(others - stale)[:5]):
            notices.append(f"{repo} also holds {foreign}, which xtrain verify will call added.")
        answer: JsonValue = {"repo": repo, "commit": commit.oid, "commit_url": commit.commit_url}
        is_closed = info.private is not False or bool(info.gated)
        return Arrived(answer, f"{self.endpoint}/{repo}", is_closed, tuple(notices))

    def _require_own_receipt(
        self, api: "HfApi", repo: str, commit: str | None, outgoing: Outgoing
    ) -> None:
        """The gate has compared this release with the recipe's own releases, and with no other."""
        try:
            with tempfile.TemporaryDirectory() as cache:
                path = api.hf_hub_download(
                    repo, RECEIPT, revision=commit, cache_dir=cache, etag_timeout=self.timeout
                )
                content = Path(path).read_bytes()
        except Exception as error:
            failure = _as_send_error(error)
            failure.cause = f"cannot read {RECEIPT} in {repo}, so nothing was uploaded: {failure}"
            failure.unanswered = False
            raise failure from None
        own = {release.receipt for release in outgoing.history.releases}
        if hashlib.sha256(content).hexdigest() not in own:
            raise SendError(
                f"{repo} holds {_described(content)}, which is no release of "
                f"{outgoing.release.recipe} in this home. The two models have not been compared, "
                "so nothing was uploaded. Name another repository in publish.hf.repo or, to "
                f"replace that model on purpose, delete {RECEIPT} from the repository."
            )

    def _stale(self, outgoing: Outgoing, others: set[str]) -> set[str]:
        """What an earlier release put there, and other weights. The history keeps them all."""
        on_top = (name for name in others if "/" not in name)
        stale = {name for name in on_top if any(fnmatch(name, glob) for glob in OTHER_WEIGHTS)}
        for release, delivery in outgoing.earlier(self.name):
            if others - stale and delivery.address == self.address:
                folder = outgoing.registry.folder(release.number)
                stale |= others & published_names(read_receipt(folder).files).keys()
        return stale

    def _token(self) -> str:
        stored = None if os.environ.get("HF_TOKEN") else get_token()
        token = stored or self.credential("HF_TOKEN", "a token that may write")
        self.secrets.add(token)
        return token

    @contextmanager
    def _client(self) -> Iterator[None]:
        """The library's own client waits for ever, and reads some error pages as JSON."""

        def refuse_when_busy(response: httpx2.Response) -> None:
            # The library repeats one part of an upload by itself, which beats starting again.
            is_part = response.request.method == "PUT"
            if response.is_error and not is_part and (error := status_error(response)).transient:
                raise error

        usual = get_session()

        def make_client(timeout: float | httpx2.Timeout, *on_response: Any) -> httpx2.Client:
            hooks = usual.event_hooks | {"response": [*usual.event_hooks["response"], *on_response]}
            return httpx2.Client(event_hooks=hooks, follow_redirects=True, timeout=timeout)

        set_client_factory(partial(make_client, self.timeout, refuse_when_busy))
        try:
            yield
        except Exception as error:  # Its errors share no base class.
            raise _as_send_error(error) from None
        finally:
            set_client_factory(partial(make_client, usual.timeout))


def _described(content: bytes) -> str:
    try:
        receipt = receipt_in(Envelope.parse(content))
    except (ValueError, UsageError):
        return f"a {RECEIPT} that this xtrain cannot make sense of"
    made = f"{receipt.created_at:%Y-%m-%d}"
    return f"a model of the recipe {receipt.recipe_name[:60]!r}, made on {made}"


def _as_send_error(error: Exception) -> SendError:
    """A full disk is no fault of the Hub's, and is raised as it is."""
    if is_disk_full(error):
        raise error
    # The library wraps the error of an upload in one of its own.
    for cause in (error, error.__cause__):
        if isinstance(cause, SendError):
            return cause
        if isinstance(cause, httpx2.RequestError):
            return transport_error(cause)
        if isinstance(response := getattr(cause, "response", None), httpx2.Response):
            failure = status_error(response)
            failure.transient |= response.status_code == BRANCH_MOVED
            return failure
    # Xet, which moves large files, reports every network fault as one of these two.
    transient = isinstance(error, RuntimeError | ConnectionError)
    return SendError(f"{type(error).__name__}: {error}", transient=transient)
