"""Builds run as the pipeline runs them: in a worker, on leased cards.

The tests' own process never opens a card, so the worker's environment is the real one.
"""

import dagster as dg

from tests.bench import Transcript
from tests.stages.train.rig import Trained
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.launcher import WorkerLauncher
from xtrain_dagster.runtime.worker import Work

CHECKPOINT = "xtrain_dagster.stages.train.checkpoint:build"


def in_worker(job, build=CHECKPOINT, transcript=None):
    transcript, results = transcript or Transcript(), []

    @dg.asset
    def step(context: dg.AssetExecutionContext, launcher: WorkerLauncher):
        with RocmGpu().lease(
            job.invocation, job.invocation.device.count, "test", transcript
        ) as lease:
            try:
                results.append(launcher.run(context, Work("test", build, job, lease), transcript))
            except XtrainError as error:
                results.append(error)
        return dg.MaterializeResult()

    dg.materialize([step], resources={"launcher": WorkerLauncher()})
    if isinstance(results[0], XtrainError):
        raise results[0]
    return Trained(job.out, results[0])
