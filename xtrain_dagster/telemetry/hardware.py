"""A device's peak FLOP/s, and the most memory that this process has used on it."""

import re
import resource
import sys
from collections.abc import Callable
from contextlib import suppress

from xtrain_dagster.base.device import Device

# The makers' dense matrix peaks in bfloat16 and float16, in TFLOP/s. The first match wins.
_PEAKS = {
    "MI300X": 1307.4,
    "MI325X": 1307.4,
    "MI350X": 2306.9,
    "MI355X": 2500.0,
    "A100": 312.0,
    "H100 NVL": 835.0,
    "H100 PCIe": 756.0,
    "H100": 989.4,
    "H200 NVL": 835.0,
    "H200": 989.4,
    "B200": 2250.0,
}


def peak_tflops(device: Device, dtype: str) -> float | None:
    # A slice of a card carries the whole card's name.
    if dtype not in ("bfloat16", "float16") or "MIG" in device.name:
        return None
    known = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device.name))
    return next(known, None)


def peak_resident_bytes() -> int:
    # On Linux, getrusage starts from the peak of the process that launched this one.
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"VmHWM:\s*(\d+) kB", status.read()):
            return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_gauge(device: Device) -> Callable[[], int]:
    """On MPS PyTorch keeps no peak, so the run's figure is the highest of these readings."""
    if device.kind == "cpu":
        return peak_resident_bytes
    import torch

    if device.kind == "mps":
        return torch.mps.driver_allocated_memory
    return torch.cuda.max_memory_allocated
