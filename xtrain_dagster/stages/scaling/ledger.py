"""A study's submissions and its budget. It lies outside the store, so `xtrain gc` leaves it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.stages.scaling.config import Experiment
from xtrain_dagster.stages.scaling.status import Corpus, Queued, Submission

LEDGER = "ledger.json"


class OverdrawnError(UsageError):
    """The experiment's time limit is more than the study has left."""


class RepeatError(UsageError):
    """The study has this experiment already."""


class Budget(Record):
    used_seconds: float
    remaining_seconds: float
    total_budget_seconds: float


class StudyRecord(Stored):
    total_budget_seconds: float = 0.0
    experiments: tuple[Submission, ...] = ()
    """Oldest first."""

    @property
    def budget(self) -> Budget:
        used = math.fsum(each.charged_seconds for each in self.experiments)
        total = self.total_budget_seconds
        return Budget(used_seconds=used, remaining_seconds=total - used, total_budget_seconds=total)

    def find(self, unique_id: str) -> Submission | None:
        return next((each for each in self.experiments if each.unique_id == unique_id), None)


@dataclass(frozen=True)
class Ledger:
    home: Home
    study: str

    @property
    def path(self) -> Path:
        return self.home.studies / self.study / LEDGER

    def read(self) -> StudyRecord:
        try:
            return StudyRecord.read(self.path)
        except FileNotFoundError:
            return StudyRecord()
        except ValueError:
            raise UsageError(
                f"{self.path} is damaged. Restore it, or move it away and run the study again: "
                "completed experiments are in the store, and are not trained twice."
            ) from None

    def check(self, config: Experiment, total: float) -> None:
        """Raise what `submit` would. It lets a refusal come before any data is read."""
        record = self.read()
        if config.max_runtime_seconds > (left := total - record.budget.used_seconds):
            raise OverdrawnError(
                f"max_runtime_seconds is {config.max_runtime_seconds:,g}, and study {self.study} "
                f"has {max(left, 0):,.1f} of its {total:,g} seconds left. Lower the limit, or "
                "raise the budget (budget_seconds, or --budget)."
            )
        if earlier := record.find(config.unique_id):
            remedy = "Change model_seed or max_runtime_seconds to make a new one"
            if not earlier.has_ended:
                remedy += ", or continue it with --resume"
            raise RepeatError(
                f"Experiment {config.unique_id} has already been submitted to study {self.study} "
                f"(status: {earlier.status.status_type}). {remedy}."
            )

    def check_text(self, text: str) -> None:
        if any(each.corpus.text != text for each in self.read().experiments):
            raise UsageError(
                f"Study {self.study} has experiments on other text or another tokenizer, and "
                "losses on the two cannot be compared. Restore them, or give this study a name "
                "of its own: rename its file, or pass --study NAME."
            )

    def submit(
        self, config: Experiment, corpus: Corpus, total: float, compute_budget: float | None = None
    ) -> Submission:
        """Reserve the experiment's whole time limit. A refusal costs nothing."""
        with self._lock():
            self.check(config, total)
            self.check_text(corpus.text)
            earlier = self.read().experiments
            submission = Submission(
                experiment_id=len(earlier) + 1,
                unique_id=config.unique_id,
                training_config=config,
                compute_budget=compute_budget or config.flops,
                corpus=corpus,
                status=Queued(queued_at=datetime.now(UTC)),
            )
            StudyRecord(total_budget_seconds=total, experiments=(*earlier, submission)).write(
                self.path
            )
        return submission

    def set_budget(self, total: float) -> None:
        with self._lock():
            self.read().model_copy(update={"total_budget_seconds": total}).write(self.path)

    def update(self, submission: Submission, **changes: object) -> Submission:
        """Only the holder of the experiment's claim may call it."""
        changed = submission.model_copy(update=changes)
        with self._lock():
            record = self.read()
            now = [changed if e.unique_id == changed.unique_id else e for e in record.experiments]
            record.model_copy(update={"experiments": tuple(now)}).write(self.path)
        return changed

    def claim(self, unique_id: str) -> FileLock:
        """Held while the experiment runs. Unlike its status, it is right after a kill too."""
        return FileLock(self.home.locks / f"experiment-{self.study}-{unique_id}.lock")

    def _lock(self) -> FileLock:
        return FileLock(self.home.locks / f"study-{self.study}.lock")


def study_entries(home: Home) -> Iterator[tuple[str, str]]:
    """The kind and key of each store entry that a study needs."""
    for path in home.studies.glob(f"*/{LEDGER}"):
        for each in Ledger(home, path.parent.name).read().experiments:
            yield "tokenizer", each.corpus.tokenizer_key
            if not each.has_ended:
                yield "sequences", each.corpus.sequences_key
            if each.key:
                yield from (("experiment", each.key), ("state", each.key))
