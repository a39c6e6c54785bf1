"""A job's log: one file, which the dispatcher appends to and any number of clients follow."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.apps.api.jobs import JobFolder
from xtrain_dagster.base.files import whole_lines

LOG = "log.txt"
POLL_SECONDS = 0.25
KEEP_ALIVE_SECONDS = 15


def append(folder: Path, entries: Iterable[tuple[datetime, str]]) -> None:
    lines = [
        f"{moment:%Y-%m-%dT%H:%M:%SZ} {line}\n"
        for moment, text in entries
        for line in text.splitlines()
    ]
    if lines:
        with (folder / LOG).open("ab") as file:
            file.write("".join(lines).encode(errors="replace"))


def say(folder: Path, *texts: str) -> None:
    append(folder, [(datetime.now(UTC), text) for text in texts])


def read(job: JobFolder, offset: int = 0) -> tuple[list[str], int]:
    """The whole lines from this byte on, and where the next one begins."""
    whole = whole_lines(job.path / LOG, offset)
    return whole.decode(errors="replace").splitlines(), offset + len(whole)


async def follow(job: JobFolder, job_uuid: str) -> AsyncIterator[str]:
    """Server-sent events, from the first line until the job has ended."""
    offset, sent_at = 0, time.monotonic()
    while True:
        try:
            # In this order, since its last line is written before it counts as ended.
            ended = job.state().has_ended
            lines, offset = read(job, offset)
        except FileNotFoundError:  # It has been deleted.
            return
        if lines or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
            sent_at = time.monotonic()
            yield f"data: {json.dumps({'job_uuid': job_uuid, 'log_lines': lines})}\n\n"
        if ended:
            return
        await asyncio.sleep(POLL_SECONDS)
