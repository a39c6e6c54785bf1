"""All that a run knows of the release that it would make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.decision import Candidate
from xtrain_dagster.releases.history import State
from xtrain_dagster.releases.release import Judgement, Training
from xtrain_dagster.releases.verdict import Verdict
from xtrain_dagster.stages.publish.stages import PublishInputs
from xtrain_dagster.store.entry import Entry


@dataclass(frozen=True)
class Draft:
    invocation: Invocation
    state: State
    """The registry's, as the gates saw it."""
    entries: Mapping[str, Entry]
    candidate: Candidate
    verdicts: Mapping[str, Verdict]
    """By gate, in the order they ran."""
    judgements: dict[str, Judgement]
    training: Training
    packaging: str
    override_reason: str | None
    send_again: bool
    build_again: Callable[[str], None]
    """Replaces a stage's result in `entries`."""

    @property
    def inputs(self) -> PublishInputs:
        return PublishInputs(self.entries)
