"""A teacher's or a judge's replies under `data.redact`. A model may know such values."""

import json
from collections.abc import Sequence
from dataclasses import replace

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.asking.request import Reply, Request
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies
from xtrain_dagster.stages.data.eval_sets.answers import CALL, read_calls
from xtrain_dagster.store.store import Store


def redacted_key(redaction: Redaction, key: str) -> str:
    return hash_value([key, redaction.model_dump(mode="json")])


class RedactedReplies(StoredReplies):
    """One that redaction changes has a key of its own. All others serve any recipe."""

    def __init__(
        self, store: Store, run: str, redactor: Redactor, *, create: bool, retry_failed: bool
    ) -> None:
        """Without `create` it serves estimates, which read no text."""
        super().__init__(store, run, create=create, retry_failed=retry_failed)
        self.redactor, self.is_read = redactor, create

    def find(self, keyed: KeyedRequest) -> Reply | None:
        reply = self._under(self._own(keyed).key, keyed) or super().find(keyed)
        return self._redacted(keyed.request, reply) if reply and self.is_read else reply

    def save(self, keyed: KeyedRequest, reply: Reply) -> Reply:
        redacted = self._redacted(keyed.request, reply)
        is_same = redacted.text == reply.text
        return super().save(keyed if is_same else self._own(keyed), redacted)

    def link(self, requests: Sequence[KeyedRequest]) -> None:
        super().link(
            [*requests, *(self._own(each) for each in requests if not each.request.labels)]
        )

    def _own(self, keyed: KeyedRequest) -> KeyedRequest:
        return replace(keyed, key=redacted_key(self.redactor.redaction, keyed.key))

    def _redacted(self, request: Request, reply: Reply) -> Reply:
        text, redact = reply.text, self.redactor
        if request.tools and CALL in text:
            said, calls = text.partition(CALL)[0], read_calls(text, request.tools) or []
            new = [(name, redact.value(arguments)) for name, arguments in calls]
            if (redact.text(said), new) != (said, calls) or redact.text(text) != text:
                written = (
                    json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in new
                )
                text = redact.text(said) + "".join(f"{CALL}{each}</tool_call>" for each in written)
        elif not request.labels:
            text = redact.text(text)
        return replace(reply, text=text, cause=reply.cause and redact.text(reply.cause))
