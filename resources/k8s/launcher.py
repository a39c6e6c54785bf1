"""The worker launcher of a cluster: a stage that computes on the device becomes a Job."""

import json
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_pipes import DAGSTER_PIPES_CONTEXT_ENV_VAR
from filelock import FileLock

from xtrain_dagster.base.errors import StageError, TransientError
from xtrain_dagster.base.interrupts import held_back
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.resources.launcher import WorkerLauncher, WorkerMessages, log_file
from xtrain_dagster.runtime.k8s.api import Api
from xtrain_dagster.runtime.k8s.attempt import JobAttempt, JobProgress
from xtrain_dagster.runtime.k8s.exchange import Exchange, Request, Tail
from xtrain_dagster.runtime.k8s.job import image_digest, worker_job
from xtrain_dagster.runtime.k8s.settings import read_cluster
from xtrain_dagster.runtime.worker import Work
from xtrain_dagster.store.entry import Output

MOST_JOBS = 10
"""For one stage of one run."""
PRINTED_EVERY_SECONDS = 5
PRINTED_CHARACTERS = 4000
"""Of each batch, so that a talkative library cannot swamp the event log."""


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


class VolumeReader(dg.PipesMessageReader):
    """Dagster's own file reader keeps its file open, and so on NFS reads late or half a line."""

    def __init__(self, exchange: Exchange, nodes: int) -> None:
        self.tails = [Tail(exchange.messages(node)) for node in range(nodes)]
        self.handler: dg.PipesMessageHandler | None = None

    @contextmanager
    def read_messages(self, handler: dg.PipesMessageHandler) -> Iterator[dict[str, Any]]:
        self.handler = handler
        yield {"path": str(self.tails[0].path)}

    def poll(self) -> None:
        """Every message of the first node, and only the errors of the others."""
        assert self.handler is not None
        for node, tail in reversed([*enumerate(self.tails)]):
            for message in map(json.loads, tail.read().splitlines()):
                if node == 0 or "error" in (message["params"] or {}).get("payload", ()):
                    self.handler.handle_message(message)

    def no_messages_debug_text(self) -> str:
        return "The worker's pod did not get as far as starting its work."


class Printed:
    """Nobody has a shell on the shared volume, so the workers' output goes to the run's log."""

    def __init__(self, request: Request, log: Callable[[str], None]) -> None:
        self.tails = [Tail(request.log_of(node)) for node in range(request.nodes)]
        self.log, self.next_batch = log, 0.0

    def poll(self, *, last: bool = False) -> None:
        if not last and time.monotonic() < self.next_batch:
            return
        self.next_batch = time.monotonic() + PRINTED_EVERY_SECONDS
        for node, tail in enumerate(self.tails):
            if text := tail.read().decode(errors="replace").replace("\0", "").strip():
                who = f"Node {node}" if len(self.tails) > 1 else "The worker"
                cut = "…" if len(text) > PRINTED_CHARACTERS else ""
                self.log(f"{who} printed:\n{cut}{text[-PRINTED_CHARACTERS:]}")
