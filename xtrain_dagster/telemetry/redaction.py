"""Errors from other people's libraries, made fit for a log."""

import os
import re
from urllib.parse import unquote

from xtrain_dagster.base.redaction import HIDDEN, text_without_secrets

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|AUTH|CREDENTIAL|HEADERS", re.IGNORECASE)
_IN_AN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[^\s'\"]+")
_AUTHORIZATION = re.compile(r"(?<=Basic )\S+|(?<=Bearer )\S+")


def describe(error: BaseException) -> str:
    text = text_without_secrets(f"{type(error).__name__}: {error}", _secrets())
    return " ".join(_AUTHORIZATION.sub(HIDDEN, text).split())[:300]


def _secrets() -> set[str]:
    values = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for value in os.environ.values():
        if "://" in value:
            values += _IN_AN_ADDRESS.findall(value)
    values += [unquote(value) for value in values]
    # A header list or `user:password` may be quoted back one part at a time.
    parts = [part for value in values for part in re.split(r"[,=:&\s]", value)]
    return {*values, *parts}
