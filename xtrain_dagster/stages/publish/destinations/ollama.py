"""Ollama: a release is tried there under a name of its own, and only then gets the public one."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.base.retrying import Backoff
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.recipe.release import Ollama
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import Delivery
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.bundle.ollama.modelfile import OLLAMA_MODEL, OllamaModel
from xtrain_dagster.stages.publish.ollama_api import OllamaApi, url_in_variable
from xtrain_dagster.stages.publish.placements import Placement
from xtrain_dagster.stages.publish.publisher import Absent, Arrived, Outgoing, Publisher
from xtrain_dagster.stages.publish.wire import (
    SendError,
    is_worth_retrying,
    require_url,
    with_progress,
)

WEIGHTS = f"model/{GGUF}"
NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:(?P<tag>\w[\w.-]{0,79}))?", re.ASCII)
RESERVED_TAG = re.compile(r"local|(.*-)?cloud", re.IGNORECASE)
"""Ollama reads these as where a model runs, and would pass the prompts on to its own servers."""
PIECE_BYTES = 2**20
SLOWEST_LOADING = 10**7
"""Bytes a second. Ollama is silent while it stores or loads the weights."""
UNREDACTED = (
    "Ollama cannot redact, and this release was trained and scored on redacted prompts. Serve it "
    "with xtrain serve, or have its clients put in the placeholders."
)


class OllamaPublisher(Publisher):
    name = "ollama"
    repeatable = holds_one = follows_live = True

    @property
    def settings(self) -> Ollama:
        assert self.recipe.publish.ollama is not None, "the recipe names it"
        return self.recipe.publish.ollama

    @property
    def address(self) -> str:
        host = os.environ.get("OLLAMA_HOST", "").strip()
        url = self.settings.url if self.has_own_url or not host else url_in_variable(host)
        return url.rstrip("/")

    @property
    def has_own_url(self) -> bool:
        return "url" in self.settings.model_fields_set

    @property
    def model(self) -> str:
        return self.settings.model or self.recipe.meta.run_name

    def describe(self) -> str:
        return f"the GGUF file, its Modelfile and a few test prompts, as the model {self.model}"

    def check_recipe(self, invocation: Invocation) -> None:
        from xtrain_dagster.stages.bundle.ollama.forecast import why_no_modelfile  # It loads Jinja.

        if not self.recipe.quantize.is_gguf:
            raise UsageError(
                "publish.ollama needs a GGUF release. Set quantize.scheme to gguf_q8_0, "
                "gguf_q4_k_m or gguf_f16, or remove publish.ollama."
            )
        found = NAME.fullmatch(self.model)
        if not found or RESERVED_TAG.fullmatch(found["tag"] or ""):
            place = "" if self.settings.model else ", by default meta.run_name"
            raise UsageError(
                f"publish.ollama.model{place}: {self.model!r} is no name for a model in Ollama. "
                "Use name, name:tag or owner/name:tag, of up to 80 letters, digits, dots, dashes "
                "and underscores each. The tags local and cloud are Ollama's own."
            )
        if any(suite.metric == "tool_call" for suite in self.recipe.eval.suites):
            raise UsageError(
                "publish.ollama: this model is tested on tool calls, and Ollama rewrites the tools "
                "that a client offers. Remove publish.ollama, and use xtrain serve."
            )
        if cause := why_no_modelfile(invocation):
            raise UsageError(
                f"publish.ollama: Ollama cannot write this model's prompts, because {cause}. "
                "Remove publish.ollama, and use xtrain serve."
            )

    def check(self) -> None:
        require_url(self.address, "publish.ollama.url, or else OLLAMA_HOST,")

    def request(self, outgoing: Outgoing) -> JsonValue:
        return [outgoing.release.weights, outgoing.release.bundle, self.model]

    def is_at(self, placed: Placement) -> bool:
        return (text_without_secrets(self.address), self.model) == (placed.address, placed.model)

    def has_release(self, outgoing: Outgoing, number: int | None) -> bool:
        """Whether the name has that release's weights or, with None, any release's."""
        api = OllamaApi(self.address, self.timeout)

        def held() -> set[str]:
            return api.weights_of(self.model) if api.digest_of(self.model) else set()

        backoff = Backoff(self.recipe.publish.retry_seconds, when=is_worth_retrying)
        if not (weights := backoff.call(held)):
            return False
        own = _weights_of_releases(outgoing)
        if number is None:
            return bool(weights & {*own.values()})
        return number not in own or own[number] in weights  # A lost receipt proves nothing.

    def still_holds(self, outgoing: Outgoing) -> bool:
        sent = outgoing.release.destinations[self.name].answer
        with suppress(SendError):
            digest = OllamaApi(self.address, self.timeout).digest_of(self.model)
            return isinstance(sent, dict) and sent.get("digest") == digest
        return False

    def look(self, outgoing: Outgoing, doubtful: Delivery | None) -> Absent:
        if not (outgoing.folder / "bundle" / OLLAMA_MODEL).is_file():
            raise SendError(
                f"release {outgoing.release.number} has no GGUF file with a Modelfile, so Ollama "
                f"keeps what it has. To stop serving that: ollama rm {self.model}"
            )
        self._require_own_name(outgoing)
        return Absent()

    def send(self, outgoing: Outgoing, reporter: Reporter) -> Arrived:
        from xtrain_dagster.stages.publish.ollama_trial import try_model  # It loads tokenizers.

        folder = outgoing.folder
        model = OllamaModel.read(folder / "bundle" / OLLAMA_MODEL)
        sha256, size = read_receipt(folder).files[WEIGHTS], (folder / WEIGHTS).stat().st_size
        api = OllamaApi(self.address, self.timeout + size / SLOWEST_LOADING)
        if not api.has_blob(sha256):
            with (folder / WEIGHTS).open("rb") as file:
                pieces = iter(partial(file.read, PIECE_BYTES), b"")
                api.add_blob(sha256, with_progress(pieces, size, reporter, "Ollama"), size)
        definition: dict[str, Any] = {
            "files": {GGUF: f"sha256:{sha256}"},
            "template": model.template,
            "system": model.system or "",
            "parameters": {**model.parameters, "stop": model.stops},
        }
        # The same for each release, so that what a killed run left is replaced.
        trial = f"xtrain-trial-{hash_value(self.model)[:12]}"
        try:
            api.create(trial, definition)
            try:
                checked = try_model(api, trial, open_release(folder), model)
            except SendError as error:
                error.cause = f"{self.model} was left as it was, because {error.cause}"
                raise
            self._require_own_name(outgoing)  # Minutes may have passed.
            self._note(outgoing, None)
            api.create(self.model, definition)
            self._note(outgoing, outgoing.release.number)
        finally:
            api.discard(trial)
        notices = (UNREDACTED,) if open_release(folder).answering.redaction else ()
        answer: JsonValue = {"digest": api.digest_of(self.model), "checked": checked}
        return Arrived(answer, self.model, notices=notices)

    def _note(self, outgoing: Outgoing, release: int | None) -> None:
        placed = Placement(
            address=text_without_secrets(self.address),
            model=self.model,
            release=release,
            at=datetime.now(UTC),
            is_overridden=self.is_overridden,
        )
        placed.write(placed.path(outgoing.registry))

    def _require_own_name(self, outgoing: Outgoing) -> None:
        """The gate has compared this release with the recipe's own releases, and with no other."""
        api = OllamaApi(self.address, self.timeout)
        if api.digest_of(self.model) is None:
            return
        if api.weights_of(self.model) & {*_weights_of_releases(outgoing).values()}:
            return
        raise SendError(
            f"it has a model {self.model} that is no release of {outgoing.release.recipe} in this "
            "home, which was left alone. Choose another publish.ollama.model or, to replace it on "
            f"purpose: ollama rm {self.model}"
        )


def _weights_of_releases(outgoing: Outgoing) -> dict[int, str | None]:
    """The SHA-256 of each one's GGUF file, where its receipt can be read."""
    found, history = {}, outgoing.history
    for number in [*(each.number for each in history.releases), *history.damaged]:
        with suppress(StageError):
            found[number] = read_receipt(outgoing.registry.folder(number)).files.get(WEIGHTS)
    return found
