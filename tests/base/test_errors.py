import errno
import sqlite3
import urllib.error

import httpx2
import pytest

from xtrain_dagster.base.errors import UsageError, as_expected


def answered(status):
    request = httpx2.Request("GET", "http://127.0.0.1")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status))


def wrapped(cause):
    try:
        try:
            raise cause
        except Exception:
            raise UsageError("The source is out of reach.") from None
    except UsageError as error:
        return error


@pytest.mark.parametrize(
    ("cause", "transient"),
    [
        (ConnectionResetError(), True),
        (httpx2.ReadTimeout(""), True),
        (answered(429), True),
        (answered(503), True),
        (urllib.error.HTTPError("", 502, "", None, None), True),
        (answered(408), True),
        (answered(404), False),
        (answered(501), False),
        (httpx2.UnsupportedProtocol(""), False),
        (FileNotFoundError(errno.ENOENT, ""), False),
        (ZeroDivisionError(), False),
    ],
)
def test_a_network_fault_may_pass_and_a_mistake_may_not(cause, transient):
    assert as_expected(wrapped(cause)).transient is transient
    assert as_expected(cause).transient is transient


@pytest.mark.parametrize(
    "cause",
    [
        OSError(errno.ENOSPC, ""),
        sqlite3.OperationalError("database or disk is full"),
        RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_named_whichever_library_meets_it(cause):
    assert str(as_expected(cause)).startswith("The disk is full.")
