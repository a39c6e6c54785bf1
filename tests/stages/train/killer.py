"""Runs a pickled job again and again in forked workers, and kills all but the last.

It is a program of its own because forking is safe only before torch has started a thread.
"""

import json
import os
import pickle
import random
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from xtrain_dagster.stages.train.checkpoint import build


@dataclass
class Pipe:
    descriptor: int

    def log(self, message):
        os.write(self.descriptor, f"{message}\n".encode())

    def progress(self, done, total, note=""):
        self.log(f"step {done}" if total else note)


def die_while_saving(record, file):
    file.write(b"PK half of a state")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def attempt(job, moment, delay):
    """`moment` is the step to kill it after, "save", or None to let it finish."""
    reading, writing = os.pipe()
    if (worker := os.fork()) == 0:
        if moment == "save":
            torch.save = die_while_saving
        try:
            Pipe(writing).log(f"identity {build(job, Pipe(writing)).identity}")
        finally:
            os._exit(0)
    os.close(writing)
    said = []
    with open(reading) as lines:
        for line in lines:
            said.append(line.strip())
            if said[-1] == f"step {moment}":
                time.sleep(delay)
                os.kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    torn = any(job.invocation.store.state_folder(job.key).glob(".step-*.tmp"))
    return {"said": said, "status": status, "torn": torn}


if __name__ == "__main__":
    delays = random.Random(0)
    attempts = [
        [attempt(job, moment, delays.uniform(0, 0.02)) for moment in [*moments, None]]
        for job, moments in pickle.loads(Path(sys.argv[1]).read_bytes())
    ]
    Path(sys.argv[2]).write_text(json.dumps(attempts))
