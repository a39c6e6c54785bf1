"""A reply's id. It holds its time, so any server can tell a new one from one that has expired."""

import re
import secrets
import time

from xtrain_dagster.apps.serving.parameters import CHAT, COMPLETIONS, RESPONSES

PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-", RESPONSES: "resp_"}
_ID = re.compile(rf"(?:{'|'.join(PREFIXES.values())})([0-9a-f]{{12}})[0-9a-f]{{20}}")


def new_serial() -> str:
    """What follows the prefix: the milliseconds since 1970, and 80 random bits."""
    return f"{time.time_ns() // 10**6:012x}{secrets.token_hex(10)}"


def made_at(reply_id: str) -> float | None:
    """As a timestamp. None if no server of xtrain's gives such ids."""
    found = _ID.fullmatch(reply_id)
    return int(found[1], 16) / 1000 if found else None
