"""In a stage's worker: run torchrun for this node, and pass on what its ranks say."""

import os
import pickle
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from xtrain_dagster.base.errors import TransientError, UsageError, XtrainError, error_for
from xtrain_dagster.base.processes import WatchedProcess, on_stop_signals, python_module
from xtrain_dagster.core.stage import AnyJob, Reporter
from xtrain_dagster.stages.train.environment import THREAD_VARIABLES, cpu_threads
from xtrain_dagster.stages.train.interruption import Interruption
from xtrain_dagster.stages.train.ranks.messages import RankReader, RankWriter
from xtrain_dagster.store.entry import Output

NODE_RANK, ADDRESS, PORT = "XTRAIN_NODE_RANK", "XTRAIN_MASTER_ADDR", "XTRAIN_MASTER_PORT"
LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 1800
"""For a rank to answer."""
AFTER_FAILURE_SECONDS = 3
"""After one rank has failed, for the others to stop by themselves."""
POLL_SECONDS = 0.1
# What a rank hears when another has gone.
LOST_PEER = re.compile(r"closed by peer|reset by peer|Broken pipe|remote process exited|Timed out")


def node_rank() -> int:
    return int(os.environ.get(NODE_RANK) or 0)


def run_ranks(build: str, job: AnyJob, reporter: Reporter) -> Output:
    """`build` is `module:function`, from (Job, Reporter, Group) to the first rank's Output."""
    folder, node = job.out.with_name(f"{job.out.name}.ranks"), node_rank()
    folder.mkdir(exist_ok=True)
    job_file = folder / f"node-{node}.pickle"
    job_file.write_bytes(pickle.dumps((build, job)))
    news, inbox, interruption = News(reporter, node), RankReader(folder), Interruption()
    # A pod that is started again skips the messages of its earlier attempt.
    list(inbox.new_messages())
    command = python_module(f"{__package__}.agent", *_rendezvous(job))
    command += [
        f"--nproc-per-node={job.invocation.device.count}",
        "--max-restarts=0",
        "--no-python",
    ]
    command += python_module(f"{__package__}.main", str(job_file))
    with (
        on_stop_signals(interruption.on_signal),
        WatchedProcess(command, _environment(job)) as agent,
    ):
        told = False
        while agent.poll() is None and time.monotonic() < news.failed_at + AFTER_FAILURE_SECONDS:
            time.sleep(POLL_SECONDS)
            news.read(inbox)
            if interruption.asked and not told:
                _ask_to_stop(agent.pid)
                told = True
        status = agent.poll()
    news.read(inbox)
    if status == 0 and node:
        return Output(identity=f"node {node}")
    if news.output is not None:
        return Output.model_validate_json(news.output)
    with suppress(OSError):
        RankWriter(folder / f"node-{node}.jsonl").send(lost=node)
    raise news.failure(stopped=told)


@dataclass
class News:
    reporter: Reporter
    node: int
    output: str | None = None
    errors: list[dict[str, Any]] = field(default_factory=list)
    failed_at: float = float("inf")

    def read(self, inbox: RankReader) -> None:
        for message in inbox.new_messages():
            match message:
                case {"log": text} if self.node == 0:
                    self.reporter.log(text)
                case {"progress": [done, total, note]} if self.node == 0:
                    self.reporter.progress(done, total, note)
                case {"output": output}:
                    self.output = output
                case {"error": _} | {"lost": _}:
                    self.failed_at = min(self.failed_at, time.monotonic())
                    if "error" in message:
                        self.errors.append(message)

    def failure(self, *, stopped: bool) -> XtrainError:
        """The first cause. The other ranks then fail only because they have lost that one."""
        causes = [e for e in self.errors if e["expected"] or not LOST_PEER.search(e["error"])]
        if cause := min(causes, key=lambda each: each["at"], default=None):
            text = (
                cause["error"] if cause["expected"] else f"Rank {cause['rank']}: {cause['error']}"
            )
            return error_for(cause["exit_code"], text, transient=cause["transient"])
        if stopped:
            return TransientError("Training was stopped. Run again to continue from the last save.")
        return TransientError(
            "A rank was killed or lost, which most often means that the host's memory ran out or "
            "a node went away, so all were stopped. Run again to continue from the last save. "
            "The worker's log says which rank."
        )


def _ask_to_stop(agent: int) -> None:
    """The ranks themselves, once there are any: torchrun would give them only 30 s to save."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(agent).children() or [psutil.Process(agent)]:
            process.terminate()


def _rendezvous(job: AnyJob) -> list[str]:
    nodes = job.recipe.hardware.nodes
    missing = [name for name in (NODE_RANK, ADDRESS, PORT) if not os.environ.get(name)]
    if missing and nodes > 1:
        raise UsageError(f"hardware.nodes: each of {nodes} nodes needs {', '.join(missing)}.")
    place = [os.environ[name] for name in (NODE_RANK, ADDRESS, PORT)] if nodes > 1 else []
    # Another node may still be waiting for its cards. A socket waits 24 days at most.
    seconds = min(PATIENCE_SECONDS + int(job.recipe.hardware.wait_minutes * 60), 2**31 // 1000)
    options = [f"--nnodes={nodes}", f"--rdzv-conf=timeout={seconds}"]
    return [*(place or ["0", LOOPBACK, "0"]), *options]


def _environment(job: AnyJob) -> dict[str, str]:
    device, variables = job.invocation.device, dict(os.environ)
    threads = max(1, cpu_threads(job.recipe) // device.count)
    variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    variables["OMP_PROC_BIND"] = "false"  # Or every rank would be bound to the same cores.
    if job.recipe.hardware.nodes == 1 or variables[ADDRESS] == LOOPBACK:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            variables.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    return variables
