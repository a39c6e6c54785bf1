"""Stage functions for the Kubernetes launcher's tests. Pods import them by name."""

import os
import signal
import time

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.store.entry import Output


def describe(job, reporter):
    print("only printed")
    reporter.log("hello")
    reporter.progress(3, 3, "done")
    (job.out / "result").write_text("made in a pod")
    return Output(identity="x", metrics=dict(os.environ))


def resume(job, reporter):
    """Works until it is told to stop, saves, and finishes at once when it finds what it saved."""
    node, notes = os.environ["XTRAIN_NODE_RANK"], job.invocation.home.root
    if not (notes / f"saved-{node}").exists():
        signal.signal(signal.SIGTERM, lambda *_: ((notes / f"saved-{node}").touch(), os._exit(1)))
        (job.out / "half").touch()
        (notes / f"working-{node}").touch()
        time.sleep(600)
    (job.out / f"whole-{node}").touch()
    while len([*job.out.glob("whole-*")]) < job.recipe.hardware.nodes:
        time.sleep(0.1)
    return Output(identity=f"node {node}")


def fail_on_the_second_node(job, reporter):
    if os.environ["XTRAIN_NODE_RANK"] == "1":
        raise UsageError("The second node's complaint.")
    time.sleep(600)


def die_on_the_second_node(job, reporter):
    if os.environ["XTRAIN_NODE_RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
