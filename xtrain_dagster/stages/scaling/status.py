"""A submitted experiment, and where it stands."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.scaling.config import Experiment
from xtrain_dagster.store.entry import Metrics


class Corpus(Metrics):
    """The tokens that a study's experiments of one vocabulary read."""

    text: str
    """The identity of the rows, and of the tokenizer if one is given."""
    tokenizer_key: str
    sequences_key: str
    train_tokens: int


class Queued(Record):
    status_type: Literal["queued"] = "queued"
    queued_at: datetime


class Dispatched(Record):
    queued_at: datetime
    dispatched_at: datetime
    run_id: str


class Running(Dispatched):
    status_type: Literal["running"] = "running"
    val_losses: tuple[float, ...] = ()


class Completed(Dispatched):
    status_type: Literal["completed"] = "completed"
    val_losses: tuple[float, ...]
    used_runtime_seconds: float
    completed_at: datetime


class Timeout(Record):
    reason: Literal["timeout"] = "timeout"
    partial_val_losses: tuple[float, ...]


class Unexpected(Record):
    reason: Literal["unexpected"] = "unexpected"
    failure: str


class Failed(Dispatched):
    status_type: Literal["failed"] = "failed"
    used_runtime_seconds: float
    failed_at: datetime
    reason: Annotated[Timeout | Unexpected, Field(discriminator="reason")]


class Submission(Record):
    experiment_id: int
    unique_id: str
    training_config: Experiment
    compute_budget: float
    """The IsoFLOP curve that it was laid out on, or else its own 6·N·D."""
    corpus: Corpus
    status: Annotated[Queued | Running | Completed | Failed, Field(discriminator="status_type")]
    key: str | None = None
    """Of its result in the store. Known once it has been dispatched."""
    reused: bool = False
    """Another study had trained it on the same tokens, so it cost this one nothing."""

    @property
    def has_ended(self) -> bool:
        return isinstance(self.status, Completed | Failed)

    @property
    def charged_seconds(self) -> float:
        limit = self.training_config.max_runtime_seconds
        if not isinstance(self.status, Completed | Failed):
            return limit
        return 0.0 if self.reused else min(max(self.status.used_runtime_seconds, 1.0), limit)

    @property
    def failure(self) -> str | None:
        if not isinstance(status := self.status, Failed):
            return None
        if isinstance(status.reason, Unexpected):
            return f"Experiment {self.unique_id} failed. {status.reason.failure}"
        config, kept = self.training_config, len(status.reason.partial_val_losses)
        return (
            f"Experiment {self.unique_id} timed out after {status.used_runtime_seconds:,.1f} s, "
            f"with {kept} of its {config.n_evals} validation losses. Raise max_runtime_seconds "
            f"from {config.max_runtime_seconds:,g}, which makes it a new experiment."
        )
