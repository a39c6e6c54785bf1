"""The thread that writes captures in batches and expires them. No request ever waits for it."""

import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

from xtrain_dagster.apps.serving.capture.settings import RecipeWatch, Settings
from xtrain_dagster.apps.serving.capture.tally import Tally
from xtrain_dagster.apps.serving.capture.transcript import Transcript
from xtrain_dagster.base.errors import XtrainError, cause_of, is_disk_full
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.upkeep.room import nearest_existing
from xtrain_dagster.traffic.captures import Capture, Captures
from xtrain_dagster.traffic.database import DamagedError
from xtrain_dagster.traffic.expiry import days_text, expire_recipe, kept_days
from xtrain_dagster.traffic.losses import reserve_room

BATCH_SECONDS = 0.25
EXPIRY_SECONDS = 60
MOST_WAITING, MOST_WAITING_BYTES = 10_000, 64 << 20
MOST_REQUEST_BYTES = 8 << 20
"""Of its text, with the prompt counted once for each answer."""
SPARED_BYTES, SPARED_SHARE = 1 << 30, 0.1
"""The lesser of the two stays free for feedback, payments and runs, which share the disk."""
UNREADABLE = "a request or its answer had an unexpected form"


class CaptureWriter:
    def __init__(self, recipe: RecipeWatch, say: Callable[[str], None]) -> None:
        self.recipe, self.tally = recipe, Tally(recipe.home, recipe.name, say)
        self.captures, self.say = Captures(recipe.home, recipe.name), say
        self._waiting: dict[str, Transcript] = {}
        """Each stays here until it is on disk, so feedback finds it in one place or the other."""
        self._waiting_bytes = 0
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._state, self._expiry_problems = "Capture is off.", set[str]()
        self._applied: Settings | None = None
        self._next_expiry = 0.0

    def start(self) -> None:
        """Raises if the recipe asks for capture, and its names model cannot be loaded."""
        settings = self.recipe.current()
        if settings.file and settings.problem:
            raise settings.problem
        self._apply(settings)
        self._thread.start()

    def stop(self) -> None:
        """Writes what waits."""
        self._stopped.set()
        self._thread.join()

    def add(self, transcript: Transcript) -> None:
        if transcript.is_empty:
            return
        transcript.close()
        with self._lock:
            size = self._waiting_bytes + transcript.size
            if transcript.fault:
                self.tally.lose(1, UNREADABLE)
            elif transcript.size > MOST_REQUEST_BYTES:
                self.tally.lose(1, f"a request had over {MOST_REQUEST_BYTES >> 20} MiB of text")
            elif len(self._waiting) >= MOST_WAITING or size > MOST_WAITING_BYTES:
                self.tally.lose(1, "requests came faster than they could be written")
            else:
                self._waiting[transcript.id], self._waiting_bytes = transcript, size

    def find(self, reply_id: str, choice: int, settings: Settings) -> Capture | None:
        """Also one that waits here. It reads the disk, so call it from a thread."""
        try:
            if transcript := self._waiting.get(reply_id):
                captures = transcript.captures(self._redactor(settings))
                return next((each for each in captures if each.choice == choice), None)
            find = partial(self.captures.find, reply_id, choice)
            return self.captures.despite_damage(find, self.say)
        except ValueError:  # A damaged record, which no retry would mend.
            return None

    def _run(self) -> None:
        is_last = False
        while True:
            with self._lock:
                batch = [*self._waiting.values()]
            # It is read after those, so an edit holds for all requests that follow it.
            settings = self.recipe.current()
            self._apply(settings)
            self._write(batch, settings)
            with self._lock:
                self._waiting_bytes -= sum(self._waiting.pop(each.id).size for each in batch)
            self.tally.report(is_last=is_last)
            if is_last:
                return
            if time.monotonic() >= self._next_expiry:
                self._expire(settings)
            is_last = self._stopped.wait(BATCH_SECONDS)

    def _apply(self, settings: Settings) -> None:
        if settings is self._applied:
            return
        self._applied, self._next_expiry, state = settings, 0, "Capture is off."
        if settings.problem:
            state = f"Nothing is captured. {cause_of(settings.problem)}."
        elif settings.is_on and settings.file:
            days = settings.file.recipe.serve.capture_days
            folder = self.captures.database.path.parent
            state = f"Requests are captured in {folder}, and kept for {days_text(days)}."
            with suppress(OSError):  # The first capture will fail too, and say why.
                reserve_room(self.recipe.home, self.recipe.name)
        if state != self._state:
            self.say(state)
        self._state = state

    def _write(self, batch: list[Transcript], settings: Settings) -> None:
        if batch and settings.problem:
            self.tally.lose(len(batch), settings.hindrance)
        if not batch or not settings.is_on:
            return
        made, redactor = [], self._redactor(settings)
        for transcript in batch:
            try:
                made.append([each.columns() for each in transcript.captures(redactor)])
            except Exception:  # Its text may quote the request.
                self.tally.lose(1, UNREADABLE)
        if not made:
            return
        rows = [row for each in made for row in each]
        try:
            self._require_room(sum(len(row[-1].encode()) for row in rows))
            self.captures.despite_damage(partial(self.captures.insert, rows), self.say)
        except Exception as error:
            self.tally.lose(len(made), failure_text(error))
        else:
            self.tally.keep(len(made))

    def _require_room(self, size: int) -> None:
        disk = shutil.disk_usage(nearest_existing(self.captures.database.path))
        spared = min(SPARED_BYTES, int(SPARED_SHARE * disk.total))
        if disk.free - size < spared:
            raise XtrainError(f"the disk is full, up to the {file_size_text(spared)} kept free")

    def _expire(self, settings: Settings) -> None:
        home, name = self.recipe.home, self.recipe.name
        serve = settings.file.recipe.serve if settings.file else None
        term = timedelta(days=kept_days(home, name, serve)).total_seconds()
        self._next_expiry = time.monotonic() + min(EXPIRY_SECONDS, term)
        try:
            problems = {*expire_recipe(home, name, serve).problems}
        except Exception as error:  # No fault in it may end the capturing.
            problems = {f"Old captures could not be expired: {failure_text(error)}."}
        for problem in sorted(problems - self._expiry_problems):
            self.say(problem)
        self._expiry_problems = problems

    def _redactor(self, settings: Settings) -> Redactor | None:
        return Redactor(settings.redaction, self.recipe.home) if settings.redaction else None


def failure_text(error: Exception) -> str:
    """For anyone who asks `/health`, so with no path, and nothing of a request."""
    if is_disk_full(error):
        return "the disk is full"
    if isinstance(error, DamagedError):
        return "the file is damaged"
    cause = (error.__context__ if isinstance(error, XtrainError) else None) or error
    if isinstance(cause, OSError):
        return f"the file cannot be written ({cause.strerror})"
    if isinstance(cause, sqlite3.Error):
        return f"the file cannot be written ({cause})"
    if isinstance(cause, XtrainError):
        return cause_of(cause).rpartition(os.sep)[2]
    return f"an unexpected {type(cause).__name__}"
