"""Submitting experiments and materialising a study's assets, in the instance that the UI shows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import dagster as dg

from xtrain_dagster.assets.assembly import build_definitions, default_resources
from xtrain_dagster.assets.scaling import PARTITIONS, job_for
from xtrain_dagster.base.errors import StageError, UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.outcome import OutcomeRecorder, StageOutcome
from xtrain_dagster.launching.run import QUIET_LOGGERS, add_partition
from xtrain_dagster.recipe.catalog import STUDIES
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.run_history import reap_killed_runs
from xtrain_dagster.resources.run_options import COMMAND_TAG, RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.stages.scaling.catalog import StudySource
from xtrain_dagster.stages.scaling.config import Experiment
from xtrain_dagster.stages.scaling.dispatch import require_memory, require_tokens
from xtrain_dagster.stages.scaling.fit import FIT, Fit
from xtrain_dagster.stages.scaling.ledger import Ledger, OverdrawnError, RepeatError
from xtrain_dagster.stages.scaling.stages import recipe_for
from xtrain_dagster.stages.scaling.status import Corpus
from xtrain_dagster.stages.scaling.study import Planned
from xtrain_dagster.telemetry.requirements import check_exporters


class StudyInterruptedError(StageError):
    """Ctrl-C or SIGTERM, which ends the command and not just one experiment."""


@dataclass
class StudyRuns:
    source: StudySource
    ledger: Ledger
    instance: dg.DagsterInstance
    definitions: dg.Definitions
    recorder: OutcomeRecorder
    gpu: RocmGpu
    notices: dict[str, None] = field(default_factory=dict)
    """Each once, in the order they came."""

    def submit(self, config: Experiment, *, resume: bool = False) -> None:
        """Reserve its time. With `resume`, an unfinished experiment keeps its reservation."""
        total = self.source.load().study.budget_seconds
        earlier = self.ledger.read().find(config.unique_id)
        if resume and earlier and not earlier.has_ended:
            self.prepare([config])
            return
        self.ledger.check(config, total)
        corpora = self.prepare([config])
        self.ledger.submit(config, corpora[config.architecture_config.vocab_size], total)

    def prepare(self, configs: Sequence[Experiment]) -> dict[int, Corpus]:
        """The corpus for each vocabulary, once it is known that every config can run on it."""
        file, store = self.source.load(), StoreResource(root=str(self.ledger.home.root))
        check_exporters(file.study.telemetry)
        if largest := max(configs, key=lambda each: each.parameters, default=None):
            require_memory(
                RunOptions().invocation(recipe_for(file, largest), store, self.gpu), largest
            )
        corpora = {}
        for config in sorted(configs, key=lambda each: -each.total_train_tokens):
            if (size := config.architecture_config.vocab_size) not in corpora:
                settings = {"vocab_size": size, "source": self.source.model_dump_json()}
                built = self._materialize("corpus", self.source.name, settings)
                corpora[size] = Corpus.of(built)
                require_tokens(corpora[size], config)
        return corpora

    def train(self, unique_id: str) -> StageOutcome:
        return self._materialize("experiment", unique_id, {"study": self.source.name})

    def fit(self, resamples: int) -> Fit:
        path = self._materialize("fit", self.source.name, {"resamples": resamples}).path
        assert path is not None, "a fit is a store entry"
        return Fit.read(path / FIT)

    def run_study(self) -> list[XtrainError]:
        """Run what is queued, oldest first, and then the layout. Gives what went wrong."""
        study, ledger = self.source.load().study, self.ledger
        plan = study.lay_out()
        queued = [each.training_config for each in ledger.read().experiments if not each.has_ended]
        corpora = self.prepare([*queued, *(each.config for each in plan)])
        ledger.set_budget(study.budget_seconds)

        # Another process may be running this study on another card. The first round leaves it its
        # experiments; the second waits for them, and spends what they refund.
        for waits in (False, True):
            for each in ledger.read().experiments:
                if not each.has_ended and (waits or not is_held(ledger.claim(each.unique_id))):
                    self._train_one_of_many(each.unique_id)
            overdrawn = []
            for number, planned in enumerate(plan, 1):
                config = planned.config
                if ledger.read().find(config.unique_id):
                    continue
                corpus = corpora[config.architecture_config.vocab_size]
                try:
                    # One at a time, so that each can reserve what the one before has refunded.
                    ledger.submit(config, corpus, study.budget_seconds, planned.compute_budget)
                except OverdrawnError as error:
                    overdrawn.append(error)
                except RepeatError:
                    pass  # The other process has just submitted it.
                else:
                    self.recorder.log("study", f"{number}/{len(plan)}: {_describe(planned)}")
                    self._train_one_of_many(config.unique_id)
        errors: list[XtrainError] = []
        if overdrawn:
            unpaid = f"{len(overdrawn)} of the {len(plan)} experiments were not submitted."
            errors.append(UsageError(f"{unpaid} {overdrawn[0]}"))
        return [*errors, *(StageError(e.failure) for e in ledger.read().experiments if e.failure)]

    def _train_one_of_many(self, unique_id: str) -> None:
        """An experiment's own failure is in the ledger, and does not stop the study."""
        try:
            self.train(unique_id)
        except XtrainError as error:
            # What leaves an experiment queued is the machine's fault, and would stop the next.
            submission = self.ledger.read().find(unique_id)
            has_ended = submission and submission.has_ended
            if isinstance(error, StudyInterruptedError) or not has_ended:
                raise

    def _materialize(
        self, asset: str, partition: str, config: Mapping[str, object]
    ) -> StageOutcome:
        add_partition(self.instance, self.ledger.home, PARTITIONS[asset].name or "", partition)
        self.recorder.clear()
        result = self.definitions.resolve_job_def(job_for(asset)).execute_in_process(
            run_config={
                "ops": {f"{STUDIES}__{asset}": {"config": dict(config)}},
                "loggers": QUIET_LOGGERS,
            },
            instance=self.instance,
            tags={COMMAND_TAG: "true", "xtrain/study": self.source.name},
            partition_key=partition,
            raise_on_error=False,
        )
        if not result.success:
            raise self.recorder.error or StudyInterruptedError(
                f"Interrupted. To continue, run: xtrain scaling study {self.source.name}"
            )
        outcome = self.recorder.stages[asset]
        if asset != "fit":
            self.notices |= dict.fromkeys(outcome.notices)
        return outcome


@contextmanager
def open_study(source: StudySource, recorder: OutcomeRecorder | None = None) -> Iterator[StudyRuns]:
    home, recorder = Home.from_environment(), recorder or OutcomeRecorder()
    usual = default_resources(home)
    with (
        open_instance(home) as instance,
        dg.build_resources({"launcher": usual["launcher"]}, instance) as lasting,
    ):
        reap_killed_runs(instance, home)
        # One launcher for all the runs, or each experiment would import torch again.
        launcher = dg.ResourceDefinition.hardcoded_resource(lasting.launcher)
        definitions = build_definitions(
            [], home, resources={"monitor": recorder, "launcher": launcher}
        )
        ledger = Ledger(home, source.name)
        yield StudyRuns(source, ledger, instance, definitions, recorder, usual["gpu"])


def _describe(planned: Planned) -> str:
    config = planned.config
    return (
        f"{config.unique_id}, {config.parameters:,} parameters on "
        f"{config.total_train_tokens:,} tokens ({planned.compute_budget:.3g} FLOPs)"
    )
