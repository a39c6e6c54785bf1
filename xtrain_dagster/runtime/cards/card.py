"""One card, a reading of it, and the way to ask a vendor's tool."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.processes import output_of

TOOL_SECONDS = 60


@dataclass(frozen=True)
class Card:
    device: Device
    name: str
    """The same in every process, whatever its visibility variables hide."""
    selector: str = ""
    """What a visibility variable calls it in this process."""
    uuid: str = ""
    smi_index: int | None = None
    sysfs: Path | None = None
    """The kernel's folder for an AMD card."""


@dataclass(frozen=True)
class AmdCard:
    """What the kernel or amd-smi says of one card."""

    node: int | None
    """Its place in the kernel's topology, which is the order that HIP numbers cards in."""
    address: str | None
    name: str | None
    arch: str | None
    memory_bytes: int | None
    uuid: str = ""
    smi_index: int | None = None
    sysfs: Path | None = None


@dataclass(frozen=True)
class Reading:
    joules: float | None = None
    """A counter, which started at any time."""
    watts: float | None = None
    memory_bytes: int | None = None
    wraps_at: float | None = None


def showing(cards: Sequence[Card]) -> dict[str, str]:
    """The variables that make these the only cards that a child process sees."""
    listed = ",".join(card.selector for card in cards)
    if cards[0].device.kind == "cuda":
        return {"CUDA_VISIBLE_DEVICES": listed}
    if cards[0].device.kind != "rocm":
        return {}
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # HIP's wins, but vLLM stops where the two differ.
        return {"HIP_VISIBLE_DEVICES": listed, "CUDA_VISIBLE_DEVICES": listed}
    return {"HIP_VISIBLE_DEVICES": listed}


def hip_variable() -> str:
    """The visibility variable that HIP obeys in this process."""
    has_own = "HIP_VISIBLE_DEVICES" in os.environ or "ROCR_VISIBLE_DEVICES" in os.environ
    return "HIP_VISIBLE_DEVICES" if has_own else "CUDA_VISIBLE_DEVICES"


def allowed_by(variable: str, cards: Sequence[Card]) -> list[Card]:
    """As the runtimes read a visibility variable: it ends at its first unknown entry."""
    if variable not in os.environ:
        return list(cards)
    allowed: list[Card] = []
    for entry in (entry.strip().lower() for entry in os.environ[variable].split(",")):
        named = [
            card
            for at, card in enumerate(cards)
            if entry == str(at) or (entry[:4] == "gpu-" and card.uuid.lower().startswith(entry))
        ]
        if len(named) != 1 or named[0] in allowed:
            break
        allowed += named
    return allowed


def ask(*command: str) -> str:
    """A tool's answer. Empty if it is absent, fails or hangs."""
    return output_of(command, TOOL_SECONDS) or ""


def read_number(path: Path) -> int | None:
    try:
        return int(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
