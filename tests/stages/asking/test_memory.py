import pytest

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.asking.memory import Copy, fit_copy

GIB = 2**30
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
"""70.6 billion weights: 131.4 GiB in half precision. A token's cache is 320 KiB."""


def cards(gibibytes, count=1):
    return Device(kind="cuda", name="a card", memory_bytes=gibibytes * GIB, count=count)


@pytest.mark.parametrize(
    ("gibibytes", "count", "needed"), [(192, 8, 1), (80, 8, 4), (96, 8, 2), (24, 8, 8), (80, 7, 4)]
)
def test_a_copy_takes_the_fewest_cards_that_divide_its_heads(gibibytes, count, needed):
    assert fit_copy(LLAMA_70B, "bfloat16", cards(gibibytes, count), "it").cards == needed


def test_the_cache_gets_what_the_weights_leave():
    left = (192 * 0.85 - 2 - 131.4) * GIB
    copy = fit_copy(LLAMA_70B, "bfloat16", cards(192), "it")
    assert copy.cache_tokens == pytest.approx(left / (320 * 1024), rel=0.02)


def test_a_model_that_no_split_holds_is_refused():
    with pytest.raises(UsageError, match=r"about 134\.\d GiB, and a card has 68\.0 GiB"):
        fit_copy(LLAMA_70B, "bfloat16", cards(80), "it")
    with pytest.raises(UsageError, match="on each of 2 cards"):
        fit_copy(LLAMA_70B, "bfloat16", cards(80, 3), "it")


def test_processes_on_a_cpu_share_its_memory():
    cpu = Device(kind="cpu", name="a CPU", memory_bytes=256 * GIB, count=8)
    with pytest.raises(UsageError, match=r"in float32 needs about 26\d\.\d GiB"):
        fit_copy(LLAMA_70B, "float32", cpu, "it")


def test_packed_weights_count_as_packed_unless_they_are_quarks():
    packed = LLAMA_70B | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    assert fit_copy(packed, "bfloat16", cards(80, 8), "it").cards == 1
    unpacked = LLAMA_70B | {"quantization_config": {"quant_method": "quark"}}
    assert fit_copy(unpacked, "bfloat16", cards(80, 8), "it").cards == 4


def test_an_unfamiliar_model_is_given_one_card():
    assert fit_copy({"n_embd": 768}, "bfloat16", cards(80, 8), "it") == Copy(1, None)
