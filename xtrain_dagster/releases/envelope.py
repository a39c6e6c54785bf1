"""An in-toto Statement in a DSSE envelope."""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xtrain_dagster.base.record import Record

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"


class Signature(Record, extra="forbid"):
    keyid: str
    sig: str


def statement(files: Mapping[str, str], predicate_type: str, predicate: object) -> dict[str, Any]:
    return {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": files[name]}} for name in sorted(files)],
        "predicateType": predicate_type,
        "predicate": predicate,
    }


def to_be_signed(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding. The type keeps one signature from passing for another."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


@dataclass(frozen=True)
class Envelope:
    payload: bytes
    signature: Signature

    @classmethod
    def around(cls, content: object, sign: Callable[[bytes], Signature]) -> "Envelope":
        payload = json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
        return cls(payload, sign(to_be_signed(PAYLOAD_TYPE, payload)))

    @classmethod
    def parse(cls, content: bytes) -> "Envelope":
        """Raises ValueError."""
        try:
            fields = json.loads(content)
            (signature,) = fields["signatures"]
            return cls(base64.b64decode(fields["payload"]), Signature.model_validate(signature))
        except (KeyError, TypeError, RecursionError):
            raise ValueError("it is not a DSSE envelope") from None

    def __bytes__(self) -> bytes:
        fields = {
            "payloadType": PAYLOAD_TYPE,
            "payload": base64.b64encode(self.payload).decode(),
            "signatures": [self.signature.model_dump()],
        }
        return f"{json.dumps(fields, indent=2)}\n".encode()
