"""A program's events as the history, telemetry and progress bar of any training run."""

import math
import shutil
import time
from dataclasses import dataclass

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.methods import Reinforcement
from xtrain_dagster.stages.train.backends.inside.orders import SNAPSHOTS, STATES, Event
from xtrain_dagster.stages.train.backends.task import TrainingTask
from xtrain_dagster.stages.train.history import History, step_note
from xtrain_dagster.telemetry.recorder import Recorder

PROGRESS = "progress.json"


class SavedProgress(Stored, frozen=False):
    """As of the program's last whole save."""

    history: History
    first_loss: float | None = None
    peak_memory: int | None = None
    finished: bool = False


def resume(task: TrainingTask, reporter: Reporter) -> SavedProgress:
    """The progress to continue from. Whatever the program saved after it is deleted."""
    fresh = SavedProgress(history=History())
    try:
        progress = SavedProgress.read(task.work / PROGRESS)
    except (OSError, ValueError):
        progress = fresh
    step = progress.history.step
    needed = [task.snapshot_folder(kept) for kept in task.snapshot_steps() if kept <= step]
    needed.append(task.snapshot_folder(step) if progress.finished else task.state_folder(step))
    if step and all(path.exists() for path in needed) and (progress.finished or task.resumes):
        reporter.log(f"Resuming after step {step} of {task.total}.")
        progress.finished |= step == task.total
        for later in range(step + 1, task.total + 1):  # Begun, and perhaps not whole.
            for folder in (task.state_folder(later), task.snapshot_folder(later)):
                shutil.rmtree(folder, ignore_errors=True)
        return progress
    if step:
        reporter.log(f"{task.name} cannot continue from step {step}, so it starts again.")
    for folder in (task.work / STATES, task.work / SNAPSHOTS):
        shutil.rmtree(folder, ignore_errors=True)
    fresh.write(task.work / PROGRESS)
    return fresh


@dataclass
class ProgressReader:
    task: TrainingTask
    progress: SavedProgress
    telemetry: Recorder
    reporter: Reporter
    origin: float | None = None
    is_saving: bool = False

    def __post_init__(self) -> None:
        self.saved_step = self.task.start

    def read(self, line: str) -> None:
        if (event := self.task.read_event(line)) is None:
            return
        history = self.progress.history
        if self.origin is None:
            if event.kind not in ("ready", "step"):  # Primus saves the base model as it converts.
                return
            self.origin = time.monotonic() - history.seconds
            self.telemetry.train_start(history.step)
            self.telemetry.step_start()
            self.reporter.progress(history.step, self.task.total, "starting")
        # Several ranks may say the same.
        if event.kind == "step" and event.step > history.step:
            self._step(event)
            history.seconds = time.monotonic() - self.origin
        elif event.kind == "saving" and not self.is_saving and event.step > self.saved_step:
            self.is_saving = True
            self.telemetry.save_start(event.step)
        elif event.kind == "saved" and event.step == history.step > self.saved_step:
            self._saved(event.step)

    def finish(self) -> None:
        if self.progress.history.unlogged:
            self.telemetry.log(self.progress.history.log_point())
        self.telemetry.train_end()
        self.progress.finished = True
        self.progress.write(self.task.work / PROGRESS)

    def _step(self, event: Event) -> None:
        task, history, loss = self.task, self.progress.history, event.figures["loss"]
        train = task.recipe.train
        if event.step != history.step + 1 or event.step > task.total:
            raise StageError(f"{task.name} reported step {event.step} after step {history.step}.")
        rows = task.feed.steps[history.step]
        if not math.isfinite(loss):
            ids = ", ".join(task.feed.table["id"][row].as_py() for row in rows[:8])
            raise StageError(
                f"The loss became {loss} at step {event.step}, whose rows begin with {ids}. Lower "
                "train.optimizer.lr, or look at a row with: xtrain data why"
            )
        if not math.isfinite(event.figures.get("reward", 0)):
            raise UsageError(
                "train.method.rewards: no reward could score any row of a step. The built-in "
                "rewards compare with a row's answer; see data.columns."
            )
        figures = {key: value for key, value in event.figures.items() if math.isfinite(value)}
        tokens = sum(task.feed.lengths[row] for row in rows)
        if isinstance(train.method, Reinforcement):
            batches = task.feed.batches[history.step][: task.device.count]
            prompts = [task.feed.lengths[row] for batch in batches for row in batch]
            tokens = round(sum(prompt + figures["reply_tokens"] for prompt in prompts))
        if event.step == 1:
            self.progress.first_loss = loss
        self.progress.peak_memory = event.peak_memory
        history.add_step(tokens, figures)
        self.telemetry.step_end(tokens=tokens)
        if event.step % max(1, min(train.logging_steps, task.total // 4)) == 0:
            self.telemetry.log(history.log_point())
        note = step_note(figures, self.telemetry.progress_note(task.total))
        self.reporter.progress(event.step, task.total, note)
        self.telemetry.step_start()

    def _saved(self, step: int) -> None:
        task = self.task
        self.progress.write(task.work / PROGRESS)
        if self.is_saving:
            self.telemetry.save_success(step)
            self.telemetry.save_end()
        self.telemetry.step_start()
        older = task.state_folder(self.saved_step)
        if older not in map(task.snapshot_folder, task.snapshot_steps()):
            shutil.rmtree(older, ignore_errors=True)
        self.saved_step, self.is_saving = step, False
