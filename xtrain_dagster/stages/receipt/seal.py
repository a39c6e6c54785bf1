"""The signature in `listing.json`. That file changes as a release is sent, so it signs itself."""

import json
from typing import Any

from xtrain_dagster.releases.envelope import Signature, to_be_signed
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.receipt.keys import SigningKey

PAYLOAD_TYPE = "application/vnd.xtrain.listing+json"


def sealed(release: Release, key: SigningKey) -> Release:
    return release.model_copy(update={"signature": key.sign(_message(release.as_stored()))})


def open_seal(content: bytes) -> tuple[dict[str, Any], bytes, Signature]:
    """The fields, what was signed and the signature. Raises ValueError.

    It reads plain JSON, so that a listing stays valid when later versions add fields.
    """
    fields = json.loads(content)
    if not isinstance(fields, dict) or content != f"{json.dumps(fields, indent=2)}\n".encode():
        raise ValueError("it is not as it was written")
    return fields, _message(fields), Signature.model_validate(fields.get("signature"))


def _message(fields: dict[str, Any]) -> bytes:
    signed = {name: value for name, value in fields.items() if name != "signature"}
    return to_be_signed(PAYLOAD_TYPE, json.dumps(signed).encode())
