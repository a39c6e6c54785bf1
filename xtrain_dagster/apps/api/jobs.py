"""Jobs on disk. The server writes what was asked, and the dispatcher what became of it."""

import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import JsonValue
from starlette.exceptions import HTTPException

from xtrain_dagster.apps.api.wire import conflict
from xtrain_dagster.apps.sweeps.space import Search
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record, Stored

CHECKPOINT_PREFIX = "job:"
Status = Literal["scheduled", "in_progress", "completed", "failed", "cancelled"]
_ADMITTING = threading.Lock()
"""Threads that wait for a file lock only poll it."""


class Download(Record):
    field: str
    url: str
    name: str


class ApiJob(Stored):
    job_uuid: str
    request: str
    """A hash, which tells a retry from another job under the same name."""
    scheduled_at: datetime
    to: str
    """Its last stage."""
    base_model: str
    parent: str | None = None
    """The job whose checkpoint it starts from."""
    downloads: tuple[Download, ...] = ()
    search: Search | None = None
    ignored: dict[str, str] = {}
    """Request fields without effect, each with the reason."""
    notices: tuple[str, ...] = ()


class JobState(Stored):
    """What its Dagster runs have come to. It outlasts them, for `xtrain gc` may delete runs."""

    status: Status = "scheduled"
    run_id: str | None = None
    trial: int | None = None
    """Set while that run is a trial's."""
    tries: int = 0
    """The runs before it on the same recipe."""
    cursor: str | None = None
    """How much of that run's log has been copied."""
    started_at: datetime | None = None
    completed_at: datetime | None = None
    resources: dict[str, JsonValue] = {}
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.completed_at is not None


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        """Also its partition of `adhoc/`."""
        self.recipe = path / f"{path.name}.yaml"
        self.artifacts = path / "artifacts"
        self.made = path / "made.json"
        """Written once its artifacts are whole."""
        self.cancel_note = path / "cancel"
        self.open_note = path.parent / "open" / path.name
        """There until the job has ended, so that finding the open jobs reads no others."""

    def exists(self) -> bool:
        return os.path.isfile(self.path / "job.json")

    def job(self) -> ApiJob:
        return ApiJob.read(self.path / "job.json")

    def state(self) -> JobState:
        try:
            return JobState.read(self.path / "state.json")
        except FileNotFoundError:
            return JobState()

    def update(self, **changes: object) -> JobState:
        old = self.state()
        if (new := old.model_copy(update=changes)) != old:
            new.write(self.path / "state.json")
        return new

    def weights(self) -> Path | None:
        if not (self.state().has_ended and self.made.exists()):
            return None
        adapter = self.artifacts / "checkpoint" / "adapter"
        return adapter if adapter.is_dir() else adapter.with_name("model")

    def needs_its_base(self) -> bool:
        weights = self.weights()
        return weights.name == "adapter" if weights else not self.state().has_ended


class Jobs:
    def __init__(self, home: Home) -> None:
        self.home, self.root = home, home.root / "jobs"

    def folder(self, job_uuid: str) -> JobFolder:
        """Named by a hash, so that a caller's text is never part of a path."""
        return JobFolder(self.root / f"job_{hash_value(job_uuid)[:24]}")

    def find(self, job_uuid: str) -> JobFolder:
        if not (folder := self.folder(job_uuid)).exists():
            raise UsageError(f"There is no job {job_uuid:.200}.")
        return folder

    def all(self) -> list[ApiJob]:
        """Oldest first."""
        jobs = []
        for path in self.root.glob("job_*"):
            with suppress(FileNotFoundError):  # It is being deleted.
                jobs.append(JobFolder(path).job())
        return sorted(jobs, key=lambda job: job.scheduled_at)

    def open(self) -> list[JobFolder]:
        folders = (JobFolder(self.root / note.name) for note in self.root.glob("open/job_*"))
        return [folder for folder in folders if folder.exists()]

    def has(self, job_uuid: str, request: str) -> bool:
        if not (folder := self.folder(job_uuid)).exists():
            return False
        if folder.job().request != request:
            raise conflict(f"job_uuid: {job_uuid} is taken by a different request. Choose another.")
        return True

    @contextmanager
    def admitting(self, job: ApiJob, max_queue: int) -> Iterator[Path]:
        """Gives a folder to fill, which then becomes the job's in one step, or not at all."""
        folder, draft = self.folder(job.job_uuid), self.root / "drafts" / uuid.uuid4().hex
        try:
            job.write(draft / "job.json")
            yield draft
            with self._lock():
                if self.has(job.job_uuid, job.request):
                    return
                folder.open_note.parent.mkdir(exist_ok=True)
                # Counting the notes is quick, but some may be of jobs that were never stored.
                notes = len(os.listdir(folder.open_note.parent))
                if notes >= max_queue and len(self.open()) >= max_queue:
                    full = f"The queue is full: {max_queue} jobs have yet to end."
                    raise HTTPException(429, full, {"retry-after": "10"})
                folder.open_note.touch()
                draft.rename(folder.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def close(self, folder: JobFolder) -> None:
        with self._lock():
            if folder.state().has_ended:  # If not, it has been deleted and submitted anew.
                folder.open_note.unlink(missing_ok=True)

    def delete(self, job_uuid: str) -> None:
        trash = self.root / "drafts" / uuid.uuid4().hex
        with self._lock():
            folder = self.find(job_uuid)
            if not folder.state().has_ended:
                raise conflict(f"Job {job_uuid} has not ended. Cancel it first.")
            for child in self.all():
                if child.parent == folder.name and self.folder(child.job_uuid).needs_its_base():
                    raise conflict(f"Job {child.job_uuid} needs the checkpoint of {job_uuid}.")
            folder.open_note.unlink(missing_ok=True)
            folder.path.rename(trash)
        shutil.rmtree(trash)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with _ADMITTING, FileLock(self.home.locks / "jobs.lock"):
            yield
