"""The worker launcher of a cluster: a stage that computes on the device becomes a Job."""

import os
import pickle
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import dagster as dg
from dagster_pipes import DAGSTER_PIPES_CONTEXT_ENV_VAR
from filelock import FileLock

from xtrain_dagster.base.errors import StageError, TransientError
from xtrain_dagster.base.interrupts import held_back
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.resources.launcher import WorkerLauncher, WorkerMessages, log_file
from xtrain_dagster.runtime.k8s.api import Api
from xtrain_dagster.runtime.k8s.attempt import JobAttempt
from xtrain_dagster.runtime.k8s.exchange import Exchange, Request
from xtrain_dagster.runtime.k8s.job import image_digest, worker_job
from xtrain_dagster.runtime.k8s.messages import Printed, VolumeReader
from xtrain_dagster.runtime.k8s.settings import read_cluster
from xtrain_dagster.runtime.k8s.status import JobProgress
from xtrain_dagster.runtime.worker import Work
from xtrain_dagster.store.entry import Output

MOST_JOBS = 10
"""For one stage of one run."""


class KubernetesLauncher(WorkerLauncher):
    """Stages that need no device are forked in the run's own pod, as on a single machine."""

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        cluster = read_cluster()
        if digest := image_digest(Api(cluster.namespace).pod(cluster.pod)):
            os.environ["XTRAIN_CONTAINER_DIGEST"] = digest

    def run(self, context: dg.AssetExecutionContext, work: Work, reporter: Reporter) -> Output:
        if work.cards is None:
            return super().run(context, work, reporter)
        self._stop()  # Its memory is of no use while a Job works.
        log, out = log_file(context, work), work.job.out
        for _ in range(MOST_JOBS):
            # A folder for each Job, because a pod on a node that was cut off may still be writing.
            with tempfile.TemporaryDirectory(dir=out.parent, ignore_cleanup_errors=True) as folder:
                exchange, inbox = Exchange(Path(folder)), WorkerMessages(reporter)
                status = _run_job(context, work, exchange, inbox, log)
                if inbox.output is None and status.phase == "lost":
                    reporter.log(f"The Job was interrupted. {status.reason}")
                    continue
                output = _result(inbox, status, log)
                shutil.rmtree(out)
                exchange.out.rename(out)
                return output
        raise TransientError(
            f"The Job was interrupted {MOST_JOBS} times. {status.reason} Run again to continue."
        )


def _run_job(
    context: dg.AssetExecutionContext,
    work: Work,
    exchange: Exchange,
    inbox: WorkerMessages,
    log: Path,
) -> JobProgress:
    cluster, invocation, cards = read_cluster(), work.job.invocation, work.cards or 0
    api = Api(cluster.namespace)
    template, owner = api.template("xtrain-worker"), api.pod(cluster.pod)
    job = worker_job(work, context.run.run_id, exchange.folder, cluster, template, owner)
    exchange.out.mkdir()
    exchange.job.write_bytes(pickle.dumps((work.build, replace(work.job, out=exchange.out))))
    reader = VolumeReader(exchange, work.nodes)
    with (
        FileLock(exchange.run_lock),
        dg.open_pipes_session(context, dg.PipesEnvContextInjector(), reader) as session,
    ):
        name = DAGSTER_PIPES_CONTEXT_ENV_VAR
        environment = {**work.lease, name: session.get_bootstrap_env_vars()[name]}
        request = Request(log=log, cards=cards, nodes=work.nodes, environment=environment)
        request.write(exchange.request)
        printed = Printed(request, context.log.info)

        def hear(*, last: bool = False) -> bool:
            with held_back():
                reader.poll()
                printed.poll(last=last)
            inbox.read(session)
            return bool(inbox.output or inbox.failures)

        minutes = invocation.recipe.hardware.wait_minutes
        status = JobAttempt(api, job, inbox.reporter.log, minutes, hear).run()
        first = list(inbox.failures)
        hear(last=True)
        inbox.failures = first or inbox.failures  # Later ones come of stopping the other nodes.
    return status


def _result(inbox: WorkerMessages, status: JobProgress, log: Path) -> Output:
    if inbox.output is None:
        if status.phase == "deleted":
            raise StageError("Someone deleted the worker's Job. Run again to continue.")
        if status.phase == "ended" and status.reason:
            raise TransientError(f"{status.reason} Run again to continue.")
    code = status.exit_code or 0
    by_signal = 128 < code < 160  # A container that signal N ended exits with 128 + N.
    return inbox.result(128 - code if by_signal else code, log)
