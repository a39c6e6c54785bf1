"""Moving one job on: from its record to a Dagster run, and from that run to its status."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import yaml

from xtrain_dagster.apps.api import logs
from xtrain_dagster.apps.api.artifacts import collect
from xtrain_dagster.apps.api.jobs import ApiJob, JobFolder, Jobs, JobState, Status
from xtrain_dagster.apps.sweeps.results import describe, write_results
from xtrain_dagster.apps.sweeps.sweep import Sweep, require_own_validation, write_recipe
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import let_go
from xtrain_dagster.launching.queue import Queue, QueuedRun
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.stages.train.stages import CHECKPOINT

MOST_INTERRUPTIONS = 20
MOST_TRANSIENT_FAULTS = 2


@dataclass(frozen=True)
class JobAdvancer:
    """Each step writes down what it will do first, so a kill at any moment loses nothing."""

    folder: JobFolder
    job: ApiJob
    queue: Queue
    home: Home

    def is_cancelled(self) -> bool:
        return self.folder.cancel_note.exists()

    def advance(self) -> None:
        state = self.folder.state()
        if state.has_ended:
            self._tidy()
        elif state.run_id:
            self._follow(state, state.run_id)
        elif self.is_cancelled():
            self.end("cancelled")
        else:
            self._begin_next()

    def _follow(self, state: JobState, run_id: str) -> None:
        if run := self.queue.find(run_id):
            self._copy_progress(state, run_id, run)
        is_done = run and run.phase == "succeeded" and state.trial is None
        if self.is_cancelled() and not is_done:
            self.queue.cancel(run_id, self._recipe(state.trial).stem)
            run = self.queue.find(run_id)
            if run is None or run.has_ended:
                self.end("cancelled")
        elif run is None:
            self._submit(run_id, state.trial)
        elif run.has_ended:
            self._handle_end(state, run_id, run)

    def end(self, status: Status, error: str | None = None) -> None:
        logs.say(self.folder.path, f"The job failed: {error}" if error else f"The job is {status}.")
        self.folder.update(status=status, error=error, completed_at=datetime.now(UTC))
        self._tidy()

    @property
    def _sweep(self) -> Sweep:
        assert self.job.search is not None, "only a search has trials"
        content, folder = yaml.safe_load(self.folder.recipe.read_bytes()), self.folder
        return Sweep(self.home, folder.path / "search", folder.name, content, self.job.search)

    def _recipe(self, trial: int | None) -> Path:
        if trial:
            return self._sweep.recipe_of(trial)
        # After a search, the job's own run takes the best trial's checkpoint from the store.
        recipe = self.folder.recipe
        return recipe.parent / "search" / recipe.name if self.job.search else recipe

    def _begin_next(self) -> None:
        """The next trial of its search, or else the job's own run."""
        let_go(self.home, self.folder.name)  # A deleted job may have had this name.
        trial = None
        if self.job.search:
            sweep = self._sweep
            if trial := sweep.next_trial():
                logs.say(self.folder.path, describe(trial))
            else:
                best = write_results(sweep, self.folder.artifacts / "search", sweep.content).best
                write_recipe(self._recipe(None), sweep.private(best.values))
                logs.say(self.folder.path, f"Trial {best.number} is the best.")
        self._begin_run(trial.number if trial else None, tries=0)

    def _begin_run(self, trial: int | None, tries: int) -> None:
        run_id = str(uuid.uuid4())
        self.folder.update(run_id=run_id, trial=trial, tries=tries, cursor=None)
        self._submit(run_id, trial)

    def _submit(self, run_id: str, trial: int | None) -> None:
        launchpad: dict[str, object] = {"local_only": True}
        if trial and (sweep := self._sweep).search.prune:
            launchpad["trial"] = str(sweep.record_of(trial))
        (self.folder.artifacts / "telemetry").mkdir(parents=True, exist_ok=True)
        to = CHECKPOINT.name if trial else self.job.to
        self.queue.submit(run_id, self._recipe(trial), to, self.job.job_uuid, launchpad)
        logs.say(self.folder.path, f"Queued as Dagster run {run_id}.")

    def _copy_progress(self, state: JobState, run_id: str, run: QueuedRun) -> None:
        lines, cursor = self.queue.log(run_id, state.cursor)
        logs.append(self.folder.path, lines)
        started_at = state.started_at or run.started_at
        device = run.device.model_dump(mode="json", exclude_none=True) if run.device else None
        self.folder.update(
            status="in_progress" if started_at else "scheduled",
            started_at=started_at,
            cursor=cursor,
            resources=device or state.resources,
        )

    def _handle_end(self, state: JobState, run_id: str, run: QueuedRun) -> None:
        error, retries = self._fault(state) if run.phase == "failed" else (None, 0)
        if run.phase == "cancelled":  # From the UI.
            self.end("cancelled")
        elif state.tries < retries:
            logs.say(self.folder.path, f"{error} Going on from what was saved.")
            self._begin_run(state.trial, state.tries + 1)
        elif state.trial:
            sweep = self._sweep
            if (trial := sweep.trials()[state.trial - 1]).state == "running":
                if error is None:
                    require_own_validation(self.home, sweep.recipe_of(state.trial).stem)
                trial = sweep.settle(state.trial, run_id, run.seconds, error)
            logs.say(self.folder.path, describe(trial))
            self.folder.update(run_id=None, trial=None)
        else:
            if not collect(self.folder, self._recipe(None), self.home):
                error = error or "Its checkpoint has gone from the store."
            self.end("failed" if error else "completed", error)

    def _fault(self, state: JobState) -> tuple[str, int]:
        """Why the run failed, and how often that is worth another run."""
        attempt = Attempts(self.home, self._recipe(state.trial).stem).read(whole=False)
        if attempt is None or attempt.run_id != state.run_id:
            return "Its run ended before its first stage. See the job's log.", MOST_TRANSIENT_FAULTS
        if attempt.ending in ("failed", "refused"):
            retries = MOST_TRANSIENT_FAULTS if attempt.transient else 0
            return attempt.error or "A stage failed.", retries
        return "Its run was interrupted.", MOST_INTERRUPTIONS

    def _tidy(self) -> None:
        trials = [path.stem for path in self.folder.path.glob("search/trials/*.json")]
        for recipe in (self.folder.name, *trials):
            let_go(self.home, recipe)
        Jobs(self.home).close(self.folder)
