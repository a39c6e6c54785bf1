"""NVIDIA cards. They are selected by UUID, because CUDA and nvidia-smi number them differently."""

from collections.abc import Sequence

from xtrain_dagster.base.device import Device
from xtrain_dagster.runtime.cards.card import Card, Reading, allowed_by, ask


def cuda_cards() -> list[Card] | None:
    """None where nvidia-smi does not know."""
    found = []
    for uuid, name, mebibytes, capability in _query("uuid,name,memory.total,compute_cap"):
        arch = f"sm_{capability.replace('.', '')}" if _number(capability) else None
        device = Device(kind="cuda", name=name, arch=arch, memory_bytes=_bytes(mebibytes))
        found.append(Card(device, uuid, selector=uuid, uuid=uuid))
    return allowed_by("CUDA_VISIBLE_DEVICES", found) if found else None


def read(cards: Sequence[Card]) -> dict[str, Reading]:
    names = {card.name for card in cards}
    return {
        uuid: Reading(watts=_number(watts), memory_bytes=_bytes(mebibytes))
        for uuid, watts, mebibytes in _query("uuid,power.draw,memory.used")
        if uuid in names
    }


def _query(fields: str) -> list[list[str]]:
    answer = ask("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in answer.splitlines()]
    return [row for row in rows if len(row) == len(fields.split(","))]


def _number(cell: str) -> float | None:
    return float(cell) if cell.replace(".", "", 1).isdecimal() else None


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdecimal() else None
