"""Sampling what a stage's devices draw and hold."""

import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.record import Stored
from xtrain_dagster.base.usage import Usage
from xtrain_dagster.core.stage import AnyJob, Reporter, run_build
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.cards import amd_smi, nvidia_smi, topology
from xtrain_dagster.runtime.cards.card import Card, Reading, read_number
from xtrain_dagster.stages.train.ranks.torchrun import node_rank
from xtrain_dagster.store.entry import Output

UNMEASURABLE = {
    "rocm": "neither amd-smi nor the kernel gives the power of every card that was used",
    "cuda": "nvidia-smi does not give the power of every card that was used",
    "mps": "macOS gives the GPU's power to root only",
    "cpu": "the CPU has no energy counter (RAPL) that this user may read",
}


@dataclass(frozen=True)
class Gauge:
    name: str
    read: Callable[[], dict[str, Reading]]
    every_seconds: float


@dataclass
class _Track:
    last: Reading
    at: float
    counted: float | None = 0.0
    """None once the counter has been absent, or reset."""
    integrated: float | None = 0.0

    def add(self, reading: Reading, now: float) -> None:
        last = self.last
        if self.counted is None or last.joules is None or reading.joules is None:
            self.counted = None
        elif (gain := reading.joules - last.joules) >= 0:
            self.counted += gain
        else:
            self.counted = self.counted + gain + last.wraps_at if last.wraps_at else None
        if self.integrated is None or last.watts is None or reading.watts is None:
            self.integrated = None
        else:
            self.integrated += (last.watts + reading.watts) / 2 * (now - self.at)
        self.last, self.at = reading, now


@dataclass
class Meter:
    device: Device
    clock: Callable[[], float] = time.monotonic
    gauge: Gauge | None = None
    tracks: dict[str, _Track] = field(default_factory=dict)
    peak_watts: float | None = None
    peak_memory_bytes: int | None = None

    def start(self, cards: Sequence[Card]) -> None:
        """With the first gauge that has the energy of every card, or else one with their memory."""
        first: dict[str, Reading] = {}
        for gauge in _gauges(self.device, cards):
            readings = gauge.read()
            if not readings or len(readings) < len(cards):
                continue
            has_energy = all(each.joules or each.watts for each in readings.values())
            if has_energy or not first:
                self.gauge, first = gauge, readings
            if has_energy:
                break
        self.tracks = {name: _Track(reading, self.clock()) for name, reading in first.items()}
        self._add(first)

    def sample(self) -> None:
        if self.gauge:
            self._add(self.gauge.read())

    def usage(self) -> Usage:
        peaks = Usage(peak_watts=self.peak_watts, peak_memory_bytes=self.peak_memory_bytes)
        tracks = self.tracks.values()
        # Some cards have a counter that never moves.
        for how, parts in (
            ("energy counter", [track.counted for track in tracks]),
            ("power, sampled", [track.integrated for track in tracks]),
        ):
            if self.gauge and all(parts):
                joules, source = sum(filter(None, parts)), f"{self.gauge.name}: {how}"
                return peaks.model_copy(update={"energy_joules": joules, "energy_source": source})
        return peaks.model_copy(update={"no_energy_because": UNMEASURABLE[self.device.kind]})

    def _add(self, readings: dict[str, Reading]) -> None:
        now = self.clock()
        for name, reading in readings.items():
            # A tool may miss one sample. The next then spans both.
            if name in self.tracks and (reading.joules or reading.watts):
                self.tracks[name].add(reading, now)
            self.peak_watts = max(self.peak_watts or 0, reading.watts or 0) or None
            memory = max(self.peak_memory_bytes or 0, reading.memory_bytes or 0)
            self.peak_memory_bytes = memory or None


class Spent(Stored):
    """By one node in one attempt. It is written at each sample, so a kill loses little of it."""

    usage: Usage


def run_metered(build: str, job: AnyJob, reporter: Reporter) -> Output:
    """Build a stage, and add what its devices used to its output."""
    device, store = job.invocation.device, job.invocation.store
    cards = [] if device.kind == "cpu" else detection.cards()
    meter = Meter(device)
    if cards or device.kind == "cpu":
        meter.start(cards)
    if meter.gauge is None:
        return run_build(build, job, reporter).model_copy(update={"usage": meter.usage()})
    folder = store.cache_folder("usage") / job.key
    if node_rank() == 0 and not store.state_folder(job.key).exists():
        shutil.rmtree(folder, ignore_errors=True)  # Nothing of an earlier attempt is used.
    own, ended = folder / f"{uuid.uuid4().hex}.json", threading.Event()
    sampler = threading.Thread(target=_keep_sampling, args=(meter, own, ended), daemon=True)
    sampler.start()
    try:
        output = run_build(build, job, reporter)
    finally:
        ended.set()
        sampler.join()
    parts = [meter.usage()]
    if node_rank() == 0:
        for path in set(folder.glob("*.json")) - {own}:
            with suppress(OSError, ValueError):
                parts.append(Spent.read(path).usage)
        if not store.state_folder(job.key).exists():  # Or a later attempt may go on from it.
            shutil.rmtree(folder, ignore_errors=True)
    return output.model_copy(update={"usage": _together(parts)})


def _keep_sampling(meter: Meter, path: Path, ended: threading.Event) -> None:
    assert meter.gauge is not None
    is_last = False
    while not is_last:
        is_last = ended.wait(meter.gauge.every_seconds)
        meter.sample()
        with suppress(OSError):  # A full disk is the stage's to report.
            Spent(usage=meter.usage()).write(path)


def _together(parts: list[Usage]) -> Usage:
    """Of several nodes or attempts. A sum with a part missing would understate the energy."""
    reason = next((part.no_energy_because for part in parts if part.no_energy_because), None)
    sources = dict.fromkeys(part.energy_source for part in parts if part.energy_source)
    return Usage(
        energy_joules=None if reason else sum(part.energy_joules or 0 for part in parts),
        energy_source=None if reason else "; ".join(sources),
        no_energy_because=reason,
        peak_watts=max(part.peak_watts or 0 for part in parts) or None,
        peak_memory_bytes=max(part.peak_memory_bytes or 0 for part in parts) or None,
    )


def _gauges(device: Device, cards: Sequence[Card]) -> list[Gauge]:
    return {
        "rocm": [
            Gauge("amd-smi", partial(amd_smi.read, cards), 5),
            Gauge("hwmon", partial(topology.read, cards), 1),
        ],
        "cuda": [Gauge("nvidia-smi", partial(nvidia_smi.read, cards), 1)],
        "cpu": [Gauge("RAPL, for whole CPU packages", _read_rapl, 5)],
        "mps": [],
    }[device.kind]


def _read_rapl() -> dict[str, Reading]:
    readings = {}
    for zone in (detection.ROOT / "sys/class/powercap").glob("intel-rapl:*"):
        used, limit = (read_number(zone / name) for name in ("energy_uj", "max_energy_range_uj"))
        # The other zones are parts of a package, or hold the packages.
        if used is not None and (zone / "name").read_text(encoding="utf-8").startswith("package"):
            readings[zone.name] = Reading(joules=used / 1e6, wraps_at=limit and limit / 1e6)
    return readings
