"""The kernel's files on AMD cards, which need no tool."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from xtrain_dagster.runtime.cards.card import AmdCard, Card, Reading, read_number

NODES = "sys/class/kfd/kfd/topology/nodes"
NAMES = {
    0x74A0: "AMD Instinct MI300A",
    0x74A1: "AMD Instinct MI300X",
    0x74B5: "AMD Instinct MI300X VF",
    0x74A5: "AMD Instinct MI325X",
    0x75A0: "AMD Instinct MI350X",
    0x75A3: "AMD Instinct MI355X",
}
"""By PCI device number. The topology has no names of its own."""


def gpu_nodes(root: Path) -> list[AmdCard] | None:
    """Those that this process may open, in the runtime's order. None if there is no topology."""
    folders = sorted((root / NODES).glob("[0-9]*"), key=lambda folder: int(folder.name))
    nodes = []
    for folder in folders:
        facts = _properties(folder / "properties")
        render = f"renderD{facts.get('drm_render_minor')}"
        # A container is shown the host's cards, and the runtime skips those it cannot open.
        may_open = os.access(root / "dev/dri" / render, os.R_OK | os.W_OK)
        if not facts.get("simd_count") or not may_open:
            continue
        sysfs, place = root / "sys/class/drm" / render / "device", facts.get("location_id", 0)
        banks = [_properties(bank) for bank in folder.glob("mem_banks/*/properties")]
        # Heaps 1 and 2 are the card's own memory.
        memory = sum(b.get("size_in_bytes", 0) for b in banks if b.get("heap_type") in (1, 2))
        slot = f"{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}.{place & 7}"
        nodes.append(
            AmdCard(
                node=int(folder.name),
                address=f"{facts.get('domain', 0):04x}:{slot}",
                uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else "",
                name=NAMES.get(facts.get("device_id", 0)),
                arch=_arch(facts.get("gfx_target_version", 0)),
                memory_bytes=memory or read_number(sysfs / "mem_info_vram_total"),
                sysfs=sysfs,
            )
        )
    return nodes if folders else None


def read(cards: Sequence[Card]) -> dict[str, Reading]:
    readings = {}
    for card in cards:
        if card.sysfs is None:
            continue
        sensors = [
            *card.sysfs.glob("hwmon/*/power1_average"),
            *card.sysfs.glob("hwmon/*/power1_input"),
        ]
        microwatts = next(filter(None, map(read_number, sensors)), None)
        readings[card.name] = Reading(
            watts=None if microwatts is None else microwatts / 1e6,
            memory_bytes=read_number(card.sysfs / "mem_info_vram_used"),
        )
    return readings


def _arch(target: int) -> str | None:
    """90402 is gfx942, and 90012 is gfx90c."""
    return f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None


def _properties(path: Path) -> dict[str, int]:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError:  # The kernel hides a card that a container is not allowed.
        return {}
    return {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", text)}
