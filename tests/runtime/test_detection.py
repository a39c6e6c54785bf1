import json

import pytest

from tests.runtime.machines import APU, MI300X, MI355X, RADEON, write
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.cards.card import showing
from xtrain_dagster.telemetry.hardware import peak_tflops

MACHINES = {
    "one MI300X": [MI300X],
    "eight MI300X": [MI300X] * 8,
    "MI355X": [MI355X] * 2,
    "Radeon": [RADEON],
    "APU": [APU],
    "APU and Radeon": [APU, RADEON],
}


def facts():
    return [(c.device.arch, c.device.memory_bytes) for c in detection.cards()]


@pytest.mark.parametrize("sources", ["topology", "amd-smi", "newer amd-smi", "topology, amd-smi"])
@pytest.mark.parametrize("models", MACHINES.values(), ids=MACHINES)
def test_each_source_gives_the_same_cards_in_the_same_order(machine, models, sources):
    if "topology" in sources:
        machine.topology(*models)
    if "amd-smi" in sources:
        machine.amd_smi(*models, wrapped="newer" in sources)
    cards = detection.cards()
    assert facts() == [(model.arch, model.mebibytes << 20) for model in models]
    assert [card.selector for card in cards] == [str(n) for n in range(len(models))]
    assert len({card.name for card in cards}) == len(models)
    if "amd-smi" in sources:
        assert [card.device.name for card in cards] == [model.name for model in models]
        assert [card.smi_index for card in cards] == [*range(len(models))][::-1]
        assert cards[0].device.rocm_version == "7.2.1"


def test_without_amd_smi_an_instinct_is_still_named_and_the_version_is_read_from_disk(machine):
    machine.topology(MI300X, RADEON)
    assert detection.cards()[0].device.rocm_version is None
    write(machine.root / "rocm/.info/version", "7.1.0-20\n")
    instinct, radeon = (card.device for card in detection.cards())
    assert (instinct.name, instinct.rocm_version) == ("AMD Instinct MI300X", "7.1.0")
    assert (peak_tflops(instinct, "bfloat16"), radeon.name) == (1307.4, "AMD gfx1100")


NOTHING_KNOWN = [
    [{"gpu": 0, "asic": "N/A", "vram": "N/A"}],
    [{"gpu": 0, "asic": {"market_name": "N/A", "target_graphics_version": "N/A"}, "vram": {}}],
    [{"gpu": 0, "asic": {"market_name": "0x744c"}, "vram": {"size": {"value": "N/A", "unit": ""}}}],
    {"gpu_data": "N/A"},
    {"error": "Driver not initialized", "code": -1},
    '[{"gpu": 0, "asic"',
    "",
]


@pytest.mark.parametrize("static", NOTHING_KNOWN, ids=str)
def test_what_amd_smi_does_not_know_is_left_unknown_or_taken_from_the_kernel(machine, static):
    machine.answer("list", [{"gpu": 0, "bdf": "0000:10:00.0", "node_id": "N/A"}])
    machine.answer("static", static)
    machine.answer("version", [{"rocm_version": "N/A"}])
    (card,) = detection.cards()
    assert (card.device.name, card.device.rocm_version, facts()) == (
        "AMD GPU",
        None,
        [(None, None)],
    )
    machine.topology(RADEON)
    assert (facts(), detection.cards()[0].smi_index) == ([("gfx1100", 24560 << 20)], 0)


def test_a_warning_before_amd_smis_answer_and_a_bare_size_are_read(machine):
    machine.amd_smi(RADEON)
    static = [{"gpu": 0, "asic": {"target_graphics_version": "gfx1100"}, "vram": {"size": 16368}}]
    machine.answer("static", f"[WARNING] The user is not in the video group\n{json.dumps(static)}")
    assert facts() == [("gfx1100", 16368 << 20)]


def test_with_no_tool_and_no_driver_the_device_is_the_cpu(machine):
    assert (detection.cards(), detection.best_device().kind) == ([], "cpu")


def test_torch_is_asked_last(machine, monkeypatch):
    seen = [["AMD Radeon", "gfx1100:xnack-", 1 << 34, "u1"]]
    monkeypatch.setattr(detection, "TORCH_PROBE", f"print({json.dumps(seen)!r})")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    write(machine.root / "dev/dxg", "")
    try:
        (card,) = detection.cards()
    finally:
        detection._seen_by_torch.cache_clear()
    assert (card.device.arch, card.name, card.selector) == ("gfx1100", "GPU-u1", "3")


def test_a_container_counts_only_the_cards_that_it_may_open(machine):
    machine.topology(*[MI300X] * 8).amd_smi(*[MI300X] * 8)
    for at in (0, 1, 2, 3, 4, 6):
        machine.render(at).unlink()
    assert [(c.name[-1:], c.selector, c.smi_index) for c in detection.cards()] == [
        ("9", "0", 2),
        ("1", "1", 0),
    ]


@pytest.mark.parametrize(
    ("variables", "nodes", "shown"),
    [
        ({"ROCR": "4,5,6", "HIP": "2", "CUDA": "0"}, [10], {"HIP": "2", "CUDA": "2"}),
        ({"ROCR": "7,6", "CUDA": "1"}, [11, 10], {"HIP": "0,1", "CUDA": "0,1"}),
        ({"CUDA": "3, 1"}, [7, 5], {"HIP": "3,1", "CUDA": "3,1"}),
        ({"ROCR": "GPU-000000000000ABC2"}, [6], {"HIP": "0"}),
        ({"HIP": "1,9,2"}, [5], {"HIP": "1"}),
        ({"HIP": "1,1"}, [5], {"HIP": "1"}),
        ({"HIP": "-1"}, [], None),
        ({"HIP": ""}, [], None),
    ],
    ids=str,
)
def test_the_visibility_variables_are_honoured(machine, monkeypatch, variables, nodes, shown):
    machine.topology(*[MI300X] * 8)
    for prefix, value in variables.items():
        monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", value)
    cards = detection.cards()
    assert [int(card.name.rpartition("-")[2]) for card in cards] == nodes
    if cards:
        assert showing(cards) == {f"{name}_VISIBLE_DEVICES": n for name, n in shown.items()}


def test_a_card_is_preferred_to_the_processors_own_graphics(machine):
    machine.topology(APU, RADEON)
    assert detection.best_device().arch == "gfx1100"


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("1", [("GPU-b", "sm_121", None)]),
        ("", []),
        ("GPU-a,9,1", [("GPU-a", "sm_90", 81559 << 20)]),
    ],
)
def test_nvidia_cards_come_through_the_same_interface(nvidia, monkeypatch, visible, expected):
    nvidia.nvidia_smi("GPU-a, NVIDIA H100, 81559, 9.0\nGPU-b, NVIDIA GB10, [N/A], 12.1\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [
        (c.selector, c.device.arch, c.device.memory_bytes) for c in detection.cards()
    ] == expected
