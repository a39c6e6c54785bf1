"""In a stage's worker: run torchrun for this node, and pass on its ranks' messages."""

import json
import os
import pickle
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from xtrain_dagster.base.errors import TransientError, UsageError, XtrainError
from xtrain_dagster.base.files import whole_lines
from xtrain_dagster.base.processes import WatchedProcess, on_stop_signals, python_module
from xtrain_dagster.core.messages import Json, MessageReader
from xtrain_dagster.core.stage import AnyJob, Reporter, Silence
from xtrain_dagster.stages.train.environment import THREAD_VARIABLES, cpu_threads
from xtrain_dagster.stages.train.interruption import Interruption
from xtrain_dagster.store.entry import Output

NODE_RANK, ADDRESS, PORT = "XTRAIN_NODE_RANK", "XTRAIN_MASTER_ADDR", "XTRAIN_MASTER_PORT"
LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 1800
"""For a rank to answer."""
GRACE_SECONDS = 3
"""After one rank has failed, for the others to stop by themselves."""
POLL_SECONDS = 0.1
LOST_PEER = re.compile(r"closed by peer|reset by peer|Broken pipe|remote process exited|Timed out")
"""The errors that a rank gets when another has ended."""


def node_rank() -> int:
    return int(os.environ.get(NODE_RANK) or 0)


def run_ranks(build: str, job: AnyJob, reporter: Reporter) -> Output:
    """`build` is `module:function`, from (Job, Reporter, Group) to the first rank's Output."""
    folder, node = job.out.with_name(f"{job.out.name}.ranks"), node_rank()
    folder.mkdir(exist_ok=True)
    job_file = folder / f"node-{node}.pickle"
    job_file.write_bytes(pickle.dumps((build, job)))
    messages = RankReader(folder, reporter if node == 0 else Silence())
    # A pod that is started again skips the messages of its earlier attempt.
    messages.offsets = {path: path.stat().st_size for path in folder.glob("*.jsonl")}
    command = python_module(f"{__package__}.agent", *_agent_arguments(job))
    command += python_module(f"{__package__}.main", str(job_file))
    interruption, stopped = Interruption(), False
    with on_stop_signals(interruption.on_signal), WatchedProcess(command, _variables(job)) as agent:
        while agent.poll() is None and time.monotonic() < messages.failed_at + GRACE_SECONDS:
            time.sleep(POLL_SECONDS)
            messages.read()
            if interruption.asked and not stopped:
                _stop_ranks(agent.pid)
                stopped = True
        status = agent.poll()
    messages.read()
    if status == 0 and node:
        return Output(identity=f"node {node}")
    if messages.output:
        return messages.output
    with suppress(OSError):
        append_message(folder / f"node-{node}.jsonl", {"lost": node})
    raise messages.failure(stopped=stopped)


def _stop_ranks(agent: int) -> None:
    """The ranks themselves, once there are any: torchrun would give them only 30 s to save."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(agent).children() or [psutil.Process(agent)]:
            process.terminate()


def _agent_arguments(job: AnyJob) -> list[str]:
    nodes = job.recipe.hardware.nodes
    place = ["0", LOOPBACK, "0"]
    if nodes > 1:
        if missing := [name for name in (NODE_RANK, ADDRESS, PORT) if not os.environ.get(name)]:
            raise UsageError(f"hardware.nodes: each of {nodes} nodes needs {', '.join(missing)}.")
        place = [os.environ[name] for name in (NODE_RANK, ADDRESS, PORT)]
    # Another node may still be waiting for its cards. A socket waits 24 days at most.
    seconds = min(PATIENCE_SECONDS + int(job.recipe.hardware.wait_minutes * 60), 2**31 // 1000)
    options = [f"--nnodes={nodes}", f"--rdzv-conf=timeout={seconds}"]
    options += [f"--nproc-per-node={job.invocation.device.count}", "--max-restarts=0"]
    return [*place, *options, "--no-python"]


def _variables(job: AnyJob) -> dict[str, str]:
    device, variables = job.invocation.device, dict(os.environ)
    threads = max(1, cpu_threads(job.recipe) // device.count)
    variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    variables["OMP_PROC_BIND"] = "false"  # Or every rank would be bound to the same cores.
    if job.recipe.hardware.nodes == 1 or variables[ADDRESS] == LOOPBACK:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            variables.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    return variables


def append_message(path: Path, message: Json) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(message) + "\n")


class RankReader(MessageReader):
    """Each rank writes a file in `folder`, on the volume that all nodes share."""

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.folder, self.failed_at = folder, float("inf")
        self.offsets: dict[Path, int] = {}

    def read(self) -> None:
        for path in sorted(self.folder.glob("*.jsonl")):
            offset = self.offsets.get(path, 0)
            lines = whole_lines(path, offset)
            self.offsets[path] = offset + len(lines)
            for line in lines.splitlines():
                with suppress(json.JSONDecodeError):  # A full disk may have cut it short.
                    self.take(message := json.loads(line))
                    if "error" in message or "lost" in message:
                        self.failed_at = min(self.failed_at, time.monotonic())

    def failure(self, *, stopped: bool) -> XtrainError:
        """The first cause. The other ranks then fail only because they have lost that one."""
        for each in sorted(self.failures, key=lambda each: each.at):
            if each.expected or not LOST_PEER.search(each.text):
                return each.as_error()
        if stopped:
            return TransientError("Training was stopped. Run again to continue from the last save.")
        return TransientError(
            "A rank was killed or lost, which most often means that the host's memory ran out or "
            "a node went away, so all were stopped. Run again to continue from the last save. "
            "The worker's log says which rank."
        )
