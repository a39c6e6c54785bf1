"""What a job made. It is linked out of the store, so `xtrain gc` cannot take it away."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.apps.api.jobs import JobFolder
from xtrain_dagster.base.files import files_under, link_file, link_tree
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.evaluate.figures import GateMetrics
from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.stages import CHECKPOINT

FOLDERS = {CHECKPOINT.name: "checkpoint", EVAL_REPORT.name: "evaluation"}
STAGES = (SOURCE_ROWS, DATASET_SHARDS, TOKEN_SHARDS, CHECKPOINT, EVAL_REPORT)
CHUNK = 1 << 20


class Made(Stored):
    """The figures of a job that has ended with a checkpoint."""

    created_at: datetime
    metrics: dict[str, JsonValue]
    """The checkpoint's."""
    evaluations: dict[str, JsonValue]
    """By task."""
    notices: tuple[str, ...]


def collect(job: JobFolder, recipe: Path, home: Home) -> bool:
    """Keep what the job's last run made. False if that is no checkpoint."""
    entries = {s.name: entry for s in STAGES if (entry := last_entry(home, job.name, s.name))}
    if (checkpoint := entries.get(CHECKPOINT.name)) is None:
        return False
    for stage, name in FOLDERS.items():
        shutil.rmtree(job.artifacts / name, ignore_errors=True)
        if stage in entries:
            link_tree(entries[stage].path, job.artifacts / name)
    (job.artifacts / "recipe.yaml").unlink(missing_ok=True)
    link_file(recipe, job.artifacts / "recipe.yaml")
    exporters = load_recipe(recipe).recipe.telemetry.exporters
    loss, report = CheckpointMetrics.of(checkpoint).eval_loss, entries.get(EVAL_REPORT.name)
    tasks = GateMetrics.of(report).as_json()["tasks"] if report else {}
    own: dict[str, JsonValue] = {} if loss is None else {"validation_loss": {"score": loss}}
    # Those of the gate are about releases.
    notices = [
        n for s, e in entries.items() if s != EVAL_REPORT.name for n in e.manifest.output.notices
    ]
    if exporters and checkpoint.manifest.created_at < job.job().scheduled_at:
        notices.append(
            "logger_config did not apply, because the store had this checkpoint and nothing was "
            "trained. Its telemetry is in checkpoint/telemetry.jsonl."
        )
    made = Made(
        created_at=checkpoint.manifest.created_at,
        metrics=checkpoint.metrics,
        evaluations=own | tasks,
        notices=tuple(notices),
    )
    made.write(job.made)
    return True


def files_of(job: JobFolder) -> dict[str, Path]:
    """By the name that a download asks for. Nothing else can be downloaded."""
    paths = files_under(job.artifacts) if job.state().has_ended else []
    return {
        path.relative_to(job.artifacts).as_posix(): path for path in paths if not path.is_symlink()
    }


def as_tar(files: dict[str, Path]) -> Iterator[bytes]:
    """`tarfile` writes a whole member at once, and a model does not fit in memory."""
    for name, path in files.items():
        with path.open("rb") as file:
            member, stat = tarfile.TarInfo(name), os.fstat(file.fileno())
            member.size, member.mtime = stat.st_size, int(stat.st_mtime)
            yield member.tobuf()
            while chunk := file.read(CHUNK):
                yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
