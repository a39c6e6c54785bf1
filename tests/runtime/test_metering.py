from types import SimpleNamespace

import pytest

from tests.bench import CPU, Transcript
from tests.runtime.machines import MI300X, quantity, write
from xtrain_dagster.base.errors import TransientError
from xtrain_dagster.core.stage import Job, Pins
from xtrain_dagster.runtime import detection, metering
from xtrain_dagster.runtime.metering import Meter
from xtrain_dagster.store.entry import Output


def metered(show, moments, device=None):
    """`moments` has, by second, the arguments with which `show` sets what the machine says."""
    now, meter = SimpleNamespace(second=0), None
    for now.second, arguments in moments.items():
        show(*arguments)
        if meter is None:
            meter = Meter(device or detection.best_device(), lambda: now.second)
            meter.start(detection.cards())
        else:
            meter.sample()
    return meter.usage()


@pytest.fixture
def two_of_three(machine, monkeypatch):
    """The third card is another run's. amd-smi calls it card 0."""
    machine.topology(*[MI300X] * 3).amd_smi(*[MI300X] * 3)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")

    def show(joules, watts, mebibytes=1000):
        def card(gpu, times):
            return {
                "gpu": gpu,
                "energy": joules and {"total_energy_consumption": quantity(joules * times, "J")},
                "power": {"socket_power": quantity(watts * times, "W") if watts else "N/A"},
                "mem_usage": {"used_vram": quantity(mebibytes * times, "MB")},
            }

        cards = [card(0, 100), card(1, 1), card(2, 1)]
        machine.answer(
            "metric", [{k: "N/A" if v is None else v for k, v in c.items()} for c in cards]
        )

    return show


def test_energy_is_the_counters_gain_on_the_leased_cards(two_of_three):
    moments = {0: (5e6, 140), 5: (None, None), 10: (5.1e6, 740, 9000), 20: (6.8e6, 300)}
    usage = metered(two_of_three, moments)
    assert (usage.energy_kwh, usage.energy_source) == (1.0, "amd-smi: energy counter")
    assert (usage.peak_watts, usage.peak_memory_bytes) == (740, 9000 << 20)


@pytest.mark.parametrize("counter", [(None, None, None), (7, 7, 7), (900, 2000, 5)], ids=str)
def test_power_is_integrated_where_the_counter_is_absent_stuck_or_reset(two_of_three, counter):
    moments = dict(zip((0, 10, 30), zip(counter, (100, 300, 300), strict=True), strict=True))
    usage = metered(two_of_three, moments)
    assert (usage.energy_joules, usage.energy_source) == (16000, "amd-smi: power, sampled")


def test_where_nothing_gives_power_there_is_a_reason_and_no_figure(two_of_three):
    usage = metered(two_of_three, {0: (None, None), 9: (None, None, 2000)})
    assert (usage.energy_kwh, usage.peak_memory_bytes) == (None, 2000 << 20)
    assert "neither amd-smi nor the kernel" in usage.no_energy_because


def test_without_amd_smi_the_kernels_sensor_is_read(machine):
    machine.topology(MI300X)
    write(machine.sysfs(0) / "mem_info_vram_used", 1 << 30)
    sensor = machine.sysfs(0) / "hwmon/hwmon3/power1_input"
    usage = metered(lambda watts: write(sensor, watts * 10**6), {0: (200,), 4: (600,)})
    assert (usage.energy_joules, usage.energy_source) == (1600, "hwmon: power, sampled")
    assert usage.peak_memory_bytes == 1 << 30


def test_an_nvidia_card_is_read_by_its_uuid(nvidia, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")

    def show(watts):
        listing = "GPU-a, H100, 81559, 9.0\nGPU-b, H100, 81559, 9.0\n"
        nvidia.nvidia_smi(listing, f"GPU-a, 700.00, 80000\nGPU-b, {watts}, 512\n")

    usage = metered(show, {0: ("100.50",), 1: ("[N/A]",), 2: ("199.50",)})
    assert (usage.energy_joules, usage.peak_memory_bytes) == (300, 512 << 20)


def test_a_cpus_counter_wraps_and_its_parts_are_not_counted_twice(machine):
    def show(joules):
        for zone, name in {"0": "package-0", "0:0": "core", "1": "psys"}.items():
            folder = machine.root / f"sys/class/powercap/intel-rapl:{zone}"
            write(folder / "name", name)
            write(folder / "energy_uj", joules * 10**6)
            write(folder / "max_energy_range_uj", 1000 * 10**6)

    assert metered(show, {0: (900,), 5: (50,), 9: (70,)}, CPU).energy_joules == 170


@pytest.mark.parametrize(("resumes", "joules"), [(True, 2 * (300 + 50)), (False, 2 * 50)])
def test_a_resumed_stage_counts_its_earlier_attempts(
    two_of_three, bench, tmp_path, monkeypatch, resumes, joules
):
    job = Job(bench.invocation(device=detection.best_device()), Pins(), {}, "key", tmp_path)

    def stopped(*_):
        two_of_three(1300, 500)
        if resumes:
            job.invocation.store.state_folder("key").mkdir(parents=True)
        raise TransientError("stopped")

    two_of_three(1000, 100)
    monkeypatch.setattr(metering, "run_build", stopped)
    with pytest.raises(TransientError):
        metering.run_metered("", job, Transcript())
    two_of_three(9000, 100)
    monkeypatch.setattr(
        metering, "run_build", lambda *_: two_of_three(9050, 90) or Output(identity="")
    )
    assert metering.run_metered("", job, Transcript()).usage.energy_joules == joules
