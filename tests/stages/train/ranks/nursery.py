"""Forks the ranks of each job that it is sent, so that they need not all import torch.

It stands in for torchrun alone: each child runs the real rank program.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import bitsandbytes  # noqa: F401
import peft.tuners.lora.bnb  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import trl.experimental.orpo  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

import xtrain_dagster.stages.train.checkpoint
import xtrain_dagster.stages.train.objectives.preference
import xtrain_dagster.stages.train.objectives.reinforcement  # noqa: F401
from xtrain_dagster.stages.train.ranks.main import main


def run(job_file, size, port):
    ranks = set()
    for rank in range(size):
        if (pid := os.fork()) == 0:
            os.dup2(2, 1)
            numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
            os.environ.update({name: str(n) for name, n in numbers.items()})
            os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
            os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
            signal.alarm(240)  # Ranks that are out of step would wait for half an hour.
            main(Path(job_file))
        ranks.add(pid)
    while ranks:
        pid, status = os.wait()
        ranks.remove(pid)
        for other in ranks if os.WIFSIGNALED(status) else ():
            os.kill(other, signal.SIGKILL)


if __name__ == "__main__":
    AutoTokenizer.from_pretrained(sys.argv[1])  # These import much on their first use.
    AutoModelForCausalLM.from_pretrained(sys.argv[1])
    gc.freeze()
    for line in sys.stdin:
        run(*json.loads(line))
        print("ended", flush=True)
