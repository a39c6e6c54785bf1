"""Finding this machine's accelerators without loading torch or opening a device."""

import os
import platform
import re
from importlib.util import find_spec
from pathlib import Path

from xtrain_dagster.base.device import Device, host_memory
from xtrain_dagster.runtime.cards.card import Card
from xtrain_dagster.runtime.cards.nvidia_smi import cuda_cards
from xtrain_dagster.runtime.cards.rocm import rocm_cards
from xtrain_dagster.runtime.cards.torch_probe import torch_cards

ROOT = Path("/")
DRIVERS = {"dev/kfd": "ROCm", "dev/nvidiactl": "CUDA", "dev/dxg": "ROCm or CUDA"}
INTEGRATED = re.compile(r"gfx(90[2c]|103[3567]|1103|115\d)")


def cpu() -> Device:
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else ""
    model = re.search(r"^model name\s*: (.+)$", text, re.M)
    name = model[1] if model else platform.processor() or platform.machine()
    return Device(kind="cpu", name=name, arch=platform.machine(), memory_bytes=host_memory())


def best_device() -> Device:
    best = best_of(cards())
    return best[0].device if best else cpu()


def cards() -> list[Card]:
    """The cards that the installed torch can use and that the visibility variables allow."""
    if os.environ.get("HIP_VISIBLE_DEVICES") == os.environ.get("CUDA_VISIBLE_DEVICES") == "-1":
        return []  # A worker with no lease need not wait for the tools.
    build = torch_build()
    has_driver = any((ROOT / driver).exists() for driver in DRIVERS)
    if "hip" in build:
        found = rocm_cards(ROOT, build.get("rocm"))
        if found is None and has_driver:
            found = torch_cards("rocm", build.get("rocm") or build["hip"])
        return found or []
    if "cuda" in build:
        # nvidia-smi's listing has no slices of a card.
        is_sliced = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
        found = None if is_sliced else cuda_cards()
        if found is None and has_driver:
            found = torch_cards("cuda", None)
        return found or []
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Card(Device(kind="mps", name="Apple GPU", memory_bytes=host_memory()), "mps")]
    return []


def best_of(found: list[Card]) -> list[Card]:
    """All those of the best model: not the processor's own graphics, then the most memory."""

    def worth(card: Card) -> tuple[bool, int]:
        return not INTEGRATED.fullmatch(card.device.arch or ""), card.device.memory_bytes or 0

    return alike(found, max(found, key=worth).device) if found else []


def alike(found: list[Card], device: Device) -> list[Card]:
    """Two cards of one model may differ by a few megabytes."""
    memory = device.memory_bytes or 0
    return [
        card
        for card in found
        if (card.device.kind, card.device.arch) == (device.kind, device.arch)
        and abs((card.device.memory_bytes or 0) - memory) <= memory / 50
    ]


def torch_build() -> dict[str, str]:
    """The `hip`, `rocm` and `cuda` versions that torch was built for, read from its source."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    text = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    return dict(re.findall(r"^(hip|rocm|cuda)\b[^=]*= *['\"](.+)['\"]", text, re.M))
