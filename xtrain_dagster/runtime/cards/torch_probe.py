"""The last resort: asking torch, in another process, because one that has asked cannot fork."""

import json
import os
from functools import cache
from typing import Literal

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.processes import PYTHON, last_line
from xtrain_dagster.runtime.cards.card import Card, ask, hip_variable

PROGRAM = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([
    [c.name, c.gcnArchName if torch.version.hip else f"sm_{c.major}{c.minor}", c.total_memory,
     str(c.uuid)]
    for c in cards
]))
"""


def torch_cards(kind: Literal["rocm", "cuda"], rocm_version: str | None) -> list[Card]:
    """Torch has applied the visibility variables, so a card keeps its entry there."""
    variable = hip_variable() if kind == "rocm" else "CUDA_VISIBLE_DEVICES"
    entries = os.environ[variable].split(",") if variable in os.environ else None
    if entries and entries[0].strip() in ("", "-1"):
        return []
    visibility = tuple(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES"))
    cards = []
    for at, (name, target, memory, uuid) in enumerate(_seen_by_torch(visibility)):
        arch = target.partition(":")[0]
        device = Device(
            kind=kind, name=name, arch=arch, memory_bytes=memory, rocm_version=rocm_version
        )
        cards.append(Card(device, f"GPU-{uuid}", entries[at].strip() if entries else str(at)))
    return cards


@cache
def _seen_by_torch(_visibility: object) -> list[tuple[str, str, int, str]]:
    answer = last_line(ask(*PYTHON, "-c", PROGRAM))
    return json.loads(answer) if answer.startswith("[") else []
