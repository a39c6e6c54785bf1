"""Refusals that have a status of their own. Any other UsageError is a 400."""

from xtrain_dagster.base.errors import UsageError


class RefusedError(UsageError):
    status = 400
    headers: dict[str, str] = {}


class ConflictError(RefusedError):
    status = 409
    headers = {"x-should-retry": "false"}  # The clients would send a 409 twice more.


class FullError(RefusedError):
    status = 429
    headers = {"retry-after": "10"}
