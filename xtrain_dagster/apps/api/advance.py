"""Moving one job on: from its record to a Dagster run, and from that run to its status."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import yaml

from xtrain_dagster.apps.api import logs
from xtrain_dagster.apps.api.artifacts import collect
from xtrain_dagster.apps.api.jobs import ApiJob, JobFolder, Jobs, JobState, Status
from xtrain_dagster.apps.sweeps.overlap import require_own_validation
from xtrain_dagster.apps.sweeps.results import describe, write_results
from xtrain_dagster.apps.sweeps.sweep import Sweep, write_recipe
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import let_go
from xtrain_dagster.launching.queue import Queue, QueuedRun
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.trial import Trial

MOST_INTERRUPTIONS = 20
MOST_TRANSIENT_FAULTS = 2


@dataclass(frozen=True)
class JobAdvancer:
    """Each step writes down what it will do first, so a kill at any moment loses nothing."""

    folder: JobFolder
    job: ApiJob
    queue: Queue
    home: Home

    def advance(self) -> None:
        folder, state = self.folder, self.folder.state()
        if state.has_ended:
            return self._tidy()
        run = self.queue.find(state.run_id) if state.run_id else None
        if run:
            state = self._copy_progress(state, run)
        is_done = run and run.phase == "succeeded" and state.trial is None
        if folder.cancel_note.exists() and not is_done:
            if state.run_id:
                self.queue.cancel(state.run_id, self._recipe(state).stem)
                run = self.queue.find(state.run_id)
            return self.end("cancelled") if run is None or run.has_ended else None
        if state.run_id is None:
            return self._submit(self._choose_next())
        if run is None:
            return self._submit(state)
        return self._handle_end(state, run) if run.has_ended else None

    def end(self, status: Status, error: str | None = None) -> None:
        logs.say(self.folder.path, f"The job failed: {error}" if error else f"The job is {status}.")
        self.folder.update(status=status, error=error, completed_at=datetime.now(UTC))
        self._tidy()

    @property
    def _sweep(self) -> Sweep | None:
        if self.job.search is None:
            return None
        content, folder = yaml.safe_load(self.folder.recipe.read_bytes()), self.folder
        return Sweep(self.home, folder.path / "search", folder.name, content, self.job.search)

    def _trial(self, state: JobState) -> tuple[Sweep, Trial] | None:
        sweep = self._sweep if state.trial else None
        return (sweep, sweep.trials()[state.trial - 1]) if sweep and state.trial else None

    def _recipe(self, state: JobState) -> Path:
        if found := self._trial(state):
            return found[0].recipe_of(found[1])
        # After a search, the job's own run takes the best trial's checkpoint from the store.
        recipe = self.folder.recipe
        return recipe.parent / "search" / recipe.name if self.job.search else recipe

    def _choose_next(self) -> JobState:
        let_go(self.home, self.folder.name)  # A deleted job may have had this name.
        trial = None
        if sweep := self._sweep:
            if trial := sweep.next_trial():
                logs.say(self.folder.path, describe(trial))
            else:
                best = write_results(sweep, self.folder.artifacts / "search", sweep.content).best
                write_recipe(self._recipe(JobState()), sweep.private(best.values))
                logs.say(self.folder.path, f"Trial {best.number} is the best.")
        number = trial.number if trial else None
        return self.folder.update(run_id=str(uuid.uuid4()), trial=number, tries=0, cursor=None)

    def _submit(self, state: JobState) -> None:
        assert state.run_id is not None
        launchpad: dict[str, object] = {"local_only": True}
        if (found := self._trial(state)) and found[0].search.prune:
            launchpad["trial"] = str(found[0].record_of(found[1]))
        (self.folder.artifacts / "telemetry").mkdir(parents=True, exist_ok=True)
        to = "checkpoint" if state.trial else self.job.to
        self.queue.submit(state.run_id, self._recipe(state), to, self.job.job_uuid, launchpad)
        logs.say(self.folder.path, f"Queued as Dagster run {state.run_id}.")

    def _copy_progress(self, state: JobState, run: QueuedRun) -> JobState:
        assert state.run_id is not None
        lines, cursor = self.queue.log(state.run_id, state.cursor)
        logs.append(self.folder.path, lines)
        started_at = state.started_at or run.started_at
        device = run.device.model_dump(mode="json", exclude_none=True) if run.device else None
        return self.folder.update(
            status="in_progress" if started_at else "scheduled",
            started_at=started_at,
            cursor=cursor,
            resources=device or state.resources,
        )

    def _handle_end(self, state: JobState, run: QueuedRun) -> None:
        assert state.run_id is not None
        if run.phase == "cancelled":  # From the UI.
            return self.end("cancelled")
        error, retries = self._fault(state) if run.phase == "failed" else (None, 0)
        if state.tries < retries:
            logs.say(self.folder.path, f"{error} Going on from what was saved.")
            tries = state.tries + 1
            return self._submit(
                self.folder.update(run_id=str(uuid.uuid4()), tries=tries, cursor=None)
            )
        if found := self._trial(state):
            sweep, trial = found
            if error is None and trial.state == "running":
                require_own_validation(self.home, sweep.recipe_of(trial).stem)
            if trial.state == "running":
                trial = sweep.settle(trial, state.run_id, run.seconds, error)
            logs.say(self.folder.path, describe(trial))
            self.folder.update(run_id=None, trial=None)
            return None
        if not collect(self.folder, self._recipe(state), self.home):
            error = error or "Its checkpoint has gone from the store."
        return self.end("failed" if error else "completed", error)

    def _fault(self, state: JobState) -> tuple[str, int]:
        """Why the run failed, and how often that is worth another run."""
        attempt = Attempts(self.home, self._recipe(state).stem).read(whole=False)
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
