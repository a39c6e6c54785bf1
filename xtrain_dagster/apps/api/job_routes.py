"""The routes of jobs, in both dialects."""

import asyncio
import time
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request
from fastapi.responses import FileResponse, StreamingResponse

from xtrain_dagster.apps.api import logs, replies
from xtrain_dagster.apps.api.artifacts import as_tar, files_of
from xtrain_dagster.apps.api.classic import ClassicDpo, ClassicSft
from xtrain_dagster.apps.api.intake import accept
from xtrain_dagster.apps.api.jobs import JobFolder, Jobs
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.v1 import V1Dpo, V1Sft
from xtrain_dagster.apps.api.wire import JobName
from xtrain_dagster.base.errors import UsageError

CLASSIC, V1 = "/post_training", "/v1/post-training"
NEVER_SHOWN = {"x-content-type-options": "nosniff", "content-security-policy": "sandbox"}
EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

router = APIRouter(tags=["jobs"])


async def _settings(request: Request) -> ApiSettings:
    return request.app.state.settings


Server = Annotated[ApiSettings, Depends(_settings)]
Accept = Annotated[str, Header()]


async def _in_query(job_uuid: str, settings: Server) -> JobFolder:
    return Jobs(settings.home).find(job_uuid)


async def _in_body(body: JobName, settings: Server) -> JobFolder:
    return Jobs(settings.home).find(body.job_uuid)


Queried = Annotated[JobFolder, Depends(_in_query)]
Posted = Annotated[JobFolder, Depends(_in_body)]


@router.post(f"{CLASSIC}/supervised_fine_tune")
def classic_fine_tune(body: ClassicSft, settings: Server) -> replies.Submitted:
    return accept(body, settings)


@router.post(f"{CLASSIC}/preference_optimize")
def classic_preference_optimize(body: ClassicDpo, settings: Server) -> replies.Submitted:
    return accept(body, settings)


@router.post(f"{V1}/supervised-fine-tune")
def fine_tune(body: V1Sft, settings: Server) -> replies.Submitted:
    return accept(body, settings)


@router.post(f"{V1}/preference-optimize")
def preference_optimize(body: V1Dpo, settings: Server) -> replies.Submitted:
    return accept(body, settings)


@router.get(f"{CLASSIC}/jobs")
@router.post(f"{CLASSIC}/jobs")
def classic_jobs(settings: Server) -> list[replies.Submitted]:
    """An array, whatever `Accept` says: the client asks for JSON Lines and cannot parse them."""
    return [replies.Submitted(job_uuid=job.job_uuid) for job in Jobs(settings.home).all()]


@router.get(f"{V1}/jobs")
def jobs(settings: Server) -> replies.JobList:
    return replies.JobList(data=classic_jobs(settings))


@router.get(f"{CLASSIC}/job/status")
def classic_status(job: Queried) -> replies.JobStatus:
    return replies.status_of(job, "classic")


@router.post(f"{CLASSIC}/job/status")
def classic_status_by_post(job: Posted) -> replies.JobStatus:
    return classic_status(job)


@router.get(f"{V1}/job/status")
def status(job: Queried) -> replies.JobStatus:
    return replies.status_of(job, "v1")


@router.get(f"{CLASSIC}/job/artifacts")
def classic_artifacts(job: Queried) -> replies.Artifacts:
    return replies.artifacts_of(job, "classic")


@router.post(f"{CLASSIC}/job/artifacts")
def classic_artifacts_by_post(job: Posted) -> replies.Artifacts:
    return classic_artifacts(job)


@router.get(f"{V1}/job/artifacts")
def artifacts(job: Queried) -> replies.Artifacts:
    return replies.artifacts_of(job, "v1")


@router.get(replies.FILE_ROUTE, response_class=FileResponse)
def artifact_file(job: Queried, name: str) -> FileResponse:
    if (path := files_of(job).get(name)) is None:
        raise UsageError(f"name: the job has no artifact {name:.200}. Its artifacts list `files`.")
    filename = PurePosixPath(name).name
    return FileResponse(
        path, headers=NEVER_SHOWN, media_type="application/octet-stream", filename=filename
    )


@router.get(f"{V1}/job/artifacts/archive", response_class=StreamingResponse)
def artifact_archive(job: Queried) -> StreamingResponse:
    if not (files := files_of(job)):
        raise UsageError("The job has no artifacts. See its status.")
    headers = {"content-disposition": f'attachment; filename="{job.name}.tar"'}
    return StreamingResponse(as_tar(files), headers=headers, media_type="application/x-tar")


@router.get(f"{CLASSIC}/job/logs", response_model=replies.LogLines, responses=EVENTS)
@router.get(f"{V1}/job/logs", response_model=replies.LogLines, responses=EVENTS)
def job_logs(job: Queried, accept: Accept = "") -> replies.LogLines | StreamingResponse:
    """With `Accept: text/event-stream`, the lines as they come, until the job has ended."""
    job_uuid = job.job().job_uuid
    if "text/event-stream" not in accept:
        return replies.LogLines(job_uuid=job_uuid, log_lines=logs.read(job)[0])
    unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(logs.follow(job, job_uuid), 200, unbuffered, "text/event-stream")


@router.post(f"{CLASSIC}/job/logs", response_model=replies.LogLines, responses=EVENTS)
def job_logs_by_post(job: Posted, accept: Accept = "") -> replies.LogLines | StreamingResponse:
    return job_logs(job, accept)


@router.post(f"{CLASSIC}/job/cancel")
@router.post(f"{V1}/job/cancel")
async def cancel(job: Posted, settings: Server) -> None:
    """Answers once the job has stopped. A job that has ended stays as it is."""
    deadline = time.monotonic() + settings.cancel_seconds
    if not job.state().has_ended:
        job.cancel_note.touch()
    while job.exists() and not job.state().has_ended and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


@router.delete(f"{V1}/job")
def delete(job_uuid: str, settings: Server) -> None:
    """Remove a job that has ended, with its artifacts."""
    Jobs(settings.home).delete(job_uuid)
