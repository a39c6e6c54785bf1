"""Rewards, which the worker computes: a user's function needs xtrain's environment."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xtrain_dagster.stages.train.backends.inside.orders import QUESTION

COLUMNS = ("completion_ids", "answer", "tools")


def reward(number: int) -> Callable[..., list[float | None]]:
    def score(prompts: list[Any], completions: list[Any], **given: Any) -> list[float | None]:
        columns = {"prompts": prompts, "completions": completions}
        columns |= {name: given[name] for name in COLUMNS}
        question = Path(f"reward-{os.environ.get('RANK', 0)}.json")
        answer = question.with_suffix(".answer")
        answer.unlink(missing_ok=True)
        question.write_text(json.dumps({"reward": number, "columns": columns}), encoding="utf-8")
        os.write(1, f"\n{QUESTION}{question}\n".encode())
        while not answer.exists():
            os.write(1, b"\n")  # It fails once the worker has gone.
            time.sleep(0.02)
        return json.loads(answer.read_bytes())

    score.__name__ = f"reward_{number}"
    return score
