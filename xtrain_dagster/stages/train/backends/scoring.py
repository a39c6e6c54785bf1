"""Answering a program that asks what its sampled replies are worth."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.stages.train.rewards import RewardFunction


def answer(question: Path, rewards: list[RewardFunction], step: int, total: int) -> None:
    asked = json.loads(question.read_bytes())
    state = SimpleNamespace(global_step=step, max_steps=total)
    # TRL gives these to a reward, for tables that xtrain does not keep.
    unheard: dict[str, Callable[..., None]] = dict.fromkeys(
        ("log_extra", "log_metric"), lambda *_, **__: None
    )
    scores = rewards[asked["reward"]](**asked["columns"], trainer_state=state, **unheard)
    write_atomically(question.with_suffix(".answer"), json.dumps(scores))
