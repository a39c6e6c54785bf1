"""The work of choosing what to set aside. It runs in a worker like a stage, and stores nothing."""

from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.releases.findings import Finding
from xtrain_dagster.stages.data.quarantine.record import SetAside
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.store.entry import Metrics


class Suspicions(Pins):
    """With neither findings nor an error, it looks for what cannot be read."""

    sources: SourcePins
    findings: tuple[Finding, ...] = ()
    error: str = ""
    """A later stage's refusal."""
    refused: tuple[str, ...] = ()
    """The ids of the rows that it refuses."""
    worst_only: bool = False


class Chosen(Metrics):
    entries: tuple[SetAside, ...]


ChoiceJob = Job[Suspicions, Inputs]

CHOICE: Stage[Pins] = Stage(
    name="quarantine",
    description="The files and rows to set aside.",
    version=1,
    build="xtrain_dagster.stages.data_check.quarantine.choice:build",
    placement=lambda _: "worker",
    needs_torch=False,
)
