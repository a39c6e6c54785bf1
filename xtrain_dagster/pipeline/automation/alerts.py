"""Webhook messages, which wait in an outbox until they are taken, and heartbeats."""

import html
import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.base.retrying import ONCE, OUTBOX, TooSoonError, is_transient, wait_asked
from xtrain_dagster.recipe.automation import Automation

TIMEOUT_SECONDS = 10
KEPT_SECONDS = 7 * 86400
OUTBOX_FOLDER = "outbox"
Log = Callable[[str], None]


class Alert(Stored):
    FORMAT = 2

    variable: str
    """The address is a secret, so only its variable's name is stored."""
    text: str
    problem: str | None = None
    """Why the last try failed."""
    refused: bool = False
    """For a lasting cause. It is kept to be shown, and not sent again."""
    tries: int = 0
    not_before: datetime | None = None


@dataclass(frozen=True)
class _Failure:
    problem: str
    lasting: bool = False
    retry_after: float = 0


def alert(home: Home, automation: Automation, text: str, page: str, log: Log) -> None:
    """`page` is the path in the UI that tells more."""
    if not automation.webhook_env:
        return
    # Slack reads these three as markup, by which a row or an error could mention a whole channel.
    text = f"{html.escape(text[:2500], quote=False)}\n<{ui_address(home)}{page}|Open in Dagster>"
    message = Alert(variable=automation.webhook_env, text=text)
    try:
        message.write(home.root / OUTBOX_FOLDER / f"{time.time_ns()}.json")
    except OSError:  # The full disk may be the very thing to tell of.
        _call(message.variable, text, log)
    else:
        deliver(home, log)


def deliver(home: Home, log: Log) -> None:
    """Oldest first. What meets a transient fault is tried again for a week, and keeps its turn."""
    if not _queued(home):
        return
    down = set()
    with FileLock(home.locks / "outbox.lock"):
        for path in _queued(home):
            try:
                left: Alert | None = Alert.read(path)
            except ValueError:
                left = None
            if left and not left.refused and left.variable not in down:
                left = _send(left, path, log)
                if left and not left.refused:
                    down.add(left.variable)
            if not left or time.time() - path.stat().st_mtime >= KEPT_SECONDS:
                path.unlink()


def _send(message: Alert, path: Path, log: Log) -> Alert | None:
    """What stays in the outbox."""
    if message.not_before and datetime.now(UTC) < message.not_before:
        return message
    failure = _call(message.variable, message.text, log)
    if failure is None:
        return None
    if address_problem(message.variable):  # Another process may have the variable.
        return message
    tries = message.tries + 1
    wait = timedelta(seconds=OUTBOX.pause(tries, failure.retry_after))
    message = Alert(
        variable=message.variable,
        text=message.text,
        problem=failure.problem,
        refused=failure.lasting,
        tries=tries,
        not_before=None if failure.lasting else datetime.now(UTC) + wait,
    )
    with suppress(OSError):  # On a full disk it is tried again on the next tick.
        made = path.stat().st_mtime
        message.write(path)
        os.utime(path, (made, made))
    return message


def heartbeat(automation: Automation, log: Log) -> None:
    if automation.heartbeat_env:
        _call(automation.heartbeat_env, None, log)


def unsent(home: Home) -> list[Alert]:
    """Those that wait, and those that were refused within a week. Oldest first."""
    found = []
    for path in _queued(home):
        with suppress(OSError, ValueError):  # It may have just been delivered.
            found.append(Alert.read(path))
    return found


def ui_address(home: Home) -> str:
    """XTRAIN_URL, or else where `xtrain up` last listened."""
    last = "http://127.0.0.1:3000"
    if home.ui_address.exists():
        last = home.ui_address.read_text(encoding="utf-8")
    return (os.environ.get("XTRAIN_URL") or last).rstrip("/")


def address_problem(variable: str) -> str | None:
    if not (address := os.environ.get(variable, "").strip()):
        return f"{variable} is not set"
    is_web = address.startswith(("http://", "https://"))
    return None if is_web else f"{variable} does not hold an http or https address"


def _call(variable: str, text: str | None, log: Log) -> _Failure | None:
    """Without a text it is a heartbeat."""
    body = None if text is None else json.dumps({"text": text}).encode()
    problem = address_problem(variable)
    failure = _Failure(problem) if problem else _request(variable, body)
    if failure:
        log(f"The {'alert' if body else 'heartbeat'} was not sent: {failure.problem}.")
    return failure


def _request(variable: str, body: bytes | None) -> _Failure | None:
    address = os.environ[variable].strip()

    def send() -> str:
        headers = {"Content-Type": "application/json"} if body else {}
        request = urllib.request.Request(address, body, headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return response.url

    try:
        answered_at = ONCE.call(send, address)
    except (OSError, ValueError, http.client.HTTPException, TooSoonError) as error:
        problem = f"the address in {variable} {_described(error)}"
        return _Failure(problem, not is_transient(error), wait_asked(error))
    if body and answered_at != address:  # urllib follows a redirect with a GET and no body.
        return _Failure(f"the address in {variable} redirects to another", lasting=True)
    return None


def _described(error: Exception) -> str:
    """Not by its message, which may quote the address."""
    if isinstance(error, TooSoonError):
        return "has asked for a pause"
    if not isinstance(error, urllib.error.HTTPError):
        return f"could not be reached ({type(error).__name__})"
    with error, suppress(OSError, http.client.HTTPException):
        if re.fullmatch(rb"[a-z]+(_[a-z]+)+", reason := error.read(60)):  # as Slack names a cause
            return f"answered {error.code} {reason.decode()}"
    return f"answered {error.code}"


def _queued(home: Home) -> list[Path]:
    return sorted(home.root.glob(f"{OUTBOX_FOLDER}/*.json"))
