import json

import pytest

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.command import Bundle
from xtrain_dagster.inference.llama_command import device_flags, room_for, serving_command
from xtrain_dagster.recipe.release import Serve

GIB = 2**30
QWEN3_06B = {
    "hidden_size": 1024,
    "head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 28,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_06B))
    with (tmp_path / "model.gguf").open("wb") as file:
        file.truncate(GIB)
    return tmp_path


def device(gibibytes, kind="cpu", count=1):
    return Device(kind=kind, name="this one", memory_bytes=gibibytes * GIB, count=count)


def command(folder, **serve):
    bundle = Bundle(
        serve=Serve(backend="llama.cpp", **serve),
        served_name="support",
        quantized=True,
        trust_remote_code=False,
        chat_template_kwargs={"enable_thinking": False},
    )
    return " ".join(serving_command(bundle, folder, "m.gguf", "127.0.0.1", 8000))


@pytest.mark.parametrize(
    ("where", "slots"),
    [
        (device(64), 8),
        (device(8), 3),  # Half of 6.8 - 1 GiB, at 896 MiB each.
        (device(8, count=2), 3),
        (device(8, "rocm", count=2), 7),
        (device(3), 1),
    ],
)
def test_slots_take_at_most_half_of_what_the_weights_leave(folder, where, slots):
    room = room_for(folder, where, "it")

    assert room.token_bytes * 8192 == 896 * 2**20
    assert room.slots(8192, wanted=8) == slots


def test_weights_that_do_not_fit_are_refused(folder):
    with pytest.raises(UsageError, match=r"Running release 1 needs about 1\.0 GiB"):
        room_for(folder, device(2), "release 1", share=0.5)


def test_each_slot_has_the_whole_length_and_the_models_own_penalty(folder):
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.05, "top_k": 20}')

    words = command(folder, slots=3, max_model_len=1000)

    assert "--parallel 3 --ctx-size 3072" in words
    assert "--no-kv-unified" in words
    assert "--temp 0 --top-k 0 --top-p 1 --min-p 0 --repeat-penalty 1.05" in words
    assert '--chat-template-kwargs {"enable_thinking": false}' in words


@pytest.mark.parametrize(
    ("reasoning", "tools", "flags"),
    [
        ("qwen3", "hermes", "--no-prefill-assistant --reasoning-format deepseek"),
        ("none", "hermes", "--no-prefill-assistant --reasoning-format none"),
        ("none", "none", "--skip-chat-parsing --reasoning-format none"),
    ],
)
def test_parsers_that_the_recipe_turns_off_are_off(folder, reasoning, tools, flags):
    assert flags in command(folder, reasoning_parser=reasoning, tool_call_parser=tools)


@pytest.mark.parametrize(
    ("kind", "cards", "flags"),
    [
        ("cpu", 1, "--device none --gpu-layers 0"),
        ("mps", 1, "--gpu-layers all --split-mode none"),
        ("rocm", 2, "--gpu-layers all --split-mode layer"),
    ],
)
def test_layers_go_to_the_device(monkeypatch, kind, cards, flags):
    monkeypatch.setenv("XTRAIN_CORES", "3")

    assert " ".join(device_flags(device(8, kind), cards)) == f"--threads 3 {flags}"
