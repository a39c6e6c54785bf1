"""One recipe's part in one run, from its first step to the alert on how it ended."""

from contextlib import suppress
from datetime import UTC, datetime

from xtrain_dagster.base.errors import GateRefusedError, XtrainError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Result
from xtrain_dagster.pipeline.automation.alert_texts import tell_ending, tell_set_aside
from xtrain_dagster.pipeline.automation.alerts import Log, address_problem
from xtrain_dagster.pipeline.automation.attempt import Attempt, Attempts, Ending, StartedBy
from xtrain_dagster.pipeline.automation.stamp import settings_stamp, watched
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.publish.catching_up import catch_up
from xtrain_dagster.stages.publish.stages import PUBLISHED_LISTING, ListingMetrics


class RecipeRun:
    def __init__(
        self,
        invocation: Invocation,
        stages: list[str],
        run_id: str,
        origin: StartedBy,
        *,
        whole: bool,
    ) -> None:
        """Call it with the recipe's lock held, and before the data is frozen.

        What lands in between is then run once more, where the other order would miss it.
        """
        self.invocation, self.whole, self.pending = invocation, whole, set(stages)
        self.attempts = Attempts(invocation.home, invocation.file.name)
        self.run: Run | None = None
        self.error: XtrainError | None = None
        self.ending: Ending = "done"
        self.not_live: int | None = None
        last, retries = self.attempts.read(whole=True), 0
        if last and origin == "automation" and (last.is_retryable or last.ending == "running"):
            retries = last.retries + 1
        self.attempt = Attempt(
            run_id=run_id,
            origin=origin,
            started_at=datetime.now(UTC),
            retries=retries,
            watched=watched(invocation) if whole else None,
            automation=invocation.recipe.automation,
        )
        self.attempts.write(self.attempt, whole=whole)

    def freeze(self, stages: list[str], force: list[str], log: Log) -> Run:
        variable = self.invocation.recipe.automation.webhook_env
        if variable and (problem := address_problem(variable)):
            consequence = "so alerts wait for a process that has it"
            log(f"automation.webhook_env: {problem} here, {consequence}.")
        if PUBLISHED_LISTING.name in stages:
            catch_up(self.invocation, log)
        self.run = Run(self.invocation, stages, force)
        self._stamp_settings()
        return self.run

    def finished(self, stage: str, result: Result, log: Log) -> None:
        self.pending.discard(stage)
        if stage == SOURCE_ROWS.name and self.run and (files := self.run.quarantined):
            # At once, since training may take hours.
            self.attempt = self.attempt.model_copy(update={"quarantined": files})
            tell_set_aside(self.invocation.home, self.invocation.file.name, self.attempt, log)
        if STAGES[stage].releases:
            self.ending = "released" if result.status == "built" else "unchanged"
            if not (listing := ListingMetrics.of(result.output)).live:
                self.not_live = listing.release

    def failed(self, error: XtrainError) -> None:
        self.error = self.error or error
        self._stamp_settings()

    def close(self, *, cancelled: bool, log: Log) -> Attempt:
        invocation, run, error = self.invocation, self.run, self.error
        ending, text = self.ending, str(error) if error else None
        if isinstance(error, GateRefusedError):
            ending = "refused"
        elif self.pending and (cancelled or not error):
            # At a terminal it takes a person to interrupt a run.
            asked = cancelled or self.attempt.origin == "command"
            ending, text = "cancelled" if asked else "interrupted", "The run was stopped."
        elif error:
            ending = "failed"
        rows = run.entries.get(SOURCE_ROWS.name) if run else None
        self.attempt = self.attempt.model_copy(
            update={
                "ended_at": datetime.now(UTC),
                "ending": ending,
                "error": text,
                "transient": ending == "failed" and bool(error and error.transient),
                "retry_after": error.retry_after if error else 0,
                "warm": bool(run and run.warm_start_refused),
                "live": invocation.registry.live_number(),
                "not_live": self.not_live,
                "rows": rows and rows.manifest.key,
                "quarantined": run.quarantined if run else (),
            }
        )
        with suppress(OSError):  # On a full disk it stays "running", and counts as killed.
            self.attempts.write(self.attempt, whole=self.whole)
        tell_ending(invocation.home, invocation.file.name, self.attempt, log)
        return self.attempt

    def _stamp_settings(self) -> None:
        if self.whole and self.attempt.settings is None:
            with suppress(OSError):
                stamp = settings_stamp(self.invocation, self.run.pins if self.run else None)
                self.attempt = self.attempt.model_copy(update={"settings": stamp})
                self.attempts.write(self.attempt, whole=True)
