"""Several ranks learn what one process learns from the same steps."""

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.stages.train.ranks.runs import (
    ADAM,
    FSDP,
    KIND,
    METHODS,
    SAMPLING,
    assert_alike,
    build,
    job_for,
)
from xtrain_dagster.base.errors import StageError, UsageError

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("method", METHODS)
def test_two_and_eight_ranks_give_one_processs_loss_and_weights(bench, on_ranks, method):
    alone = build(job_for(bench, METHODS[method]), bench.transcript)
    for count in (2, 8):
        for name, spread in {"ddp": {}, "fsdp": FSDP}.items():
            run = on_ranks(job_for(bench, METHODS[method] | spread, count), bench.transcript)
            assert (run.metrics["devices"], run.metrics["parallelism"]) == (count, name)
            assert run.metrics["trained_parameters"] == alone.metrics["trained_parameters"]
            assert_alike(run, alone)
    loader = AutoModelForCausalLM if (run.path / "model").exists() else AutoPeftModelForCausalLM
    loader.from_pretrained(next(run.path.glob("*/*.safetensors")).parent)


FULL, THRIFTY = {KIND: "full"}, {"train.fsdp.memory_efficient_wrap": True}
VARIANTS = {
    "one unit": ("llama", FULL | {"train.fsdp.auto_wrap": False}),
    "offloaded": ("llama", FULL | {"train.fsdp.cpu_offload": True}),
    "embeddings apart": ("qwen2", FULL | THRIFTY | {"train.gradient_checkpointing": True}),
    "sampling in step": ("qwen2", METHODS["grpo"] | THRIFTY | {"train.method.adapter.r": 4}),
    "recomputed": ("llama", {"train.gradient_checkpointing": True, "train.shuffle": False}),
    "packed": ("llama", {"data.packing": True, "train.batch.global_size": 2}),
    "clipped": ("llama", FULL | {"train.optimizer.grad_clip": 0.1}),
    "adapted head": ("qwen2", {"train.method.target_modules": ["lm_head", "q_proj"]}),
    "experts": ("qwen3_moe", {}),
    "recurrent": ("qwen3_5_moe", {}),
    "plain path": ("gemma2_capped", FULL),
    "leaves the fast path late": ("bloom_alibi", FULL),
    "plain sampling": ("granite_scaled", {KIND: "gspo"} | SAMPLING),
}


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_so_do_three_ranks_with_each_setting_and_family(bench_of, on_ranks, family, changes):
    bench = bench_of(family)
    alone = build(job_for(bench, changes), bench.transcript)
    for spread in ({}, FSDP):
        run = on_ranks(job_for(bench, changes | spread, 3), bench.transcript)
        assert run.metrics["path"] == alone.metrics["path"]
        assert_alike(run, alone)


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        (FULL, "bfloat16"),
        ({}, "bfloat16"),
        ({KIND: "qlora", "train.method.quant_bits": 8}, "float32"),
        (ADAM | {"train.optimizer.name": "lion", "train.method.r": 1}, "float32"),
    ],
    ids=["full in bfloat16", "lora in bfloat16", "8 bits", "lion"],
)
def test_coarser_arithmetic_stays_close(bench, on_ranks, changes, dtype):
    alone = build(job_for(bench, changes, dtype=dtype), bench.transcript)
    for spread in ({}, FSDP):
        run = on_ranks(job_for(bench, changes | spread, 2, dtype=dtype), bench.transcript)
        assert run.curve() == pytest.approx(alone.curve(), rel=0.03)
        assert run.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=0.1)


def test_an_older_torch_leaves_4_bit_weights_whole_and_says_so(bench, on_ranks):
    job = job_for(bench, METHODS["qlora"] | FSDP, 2)
    run = on_ranks(job, bench.transcript, "tests.stages.train.ranks.runs:as_on_an_older_torch")
    assert "whole on each device, because sharding 4-bit weights needs torch 2.13" in run.notices
    assert_alike(run, build(job_for(bench, METHODS["qlora"]), bench.transcript))


def test_a_step_is_per_device_times_the_devices(bench, on_ranks):
    batch = {"train.batch.global_size": None, "train.batch.per_device": 2}
    run = on_ranks(job_for(bench, batch, 3), bench.transcript)
    assert_alike(run, build(job_for(bench, {"train.batch.global_size": 6}), bench.transcript))


def test_a_divergence_stops_every_rank_and_names_the_rows(bench, on_ranks):
    changes = FULL | FSDP | {"train.optimizer.lr": 1e30, "train.optimizer.grad_clip": 0}
    with pytest.raises(StageError, match=r"^The .* became (nan|inf) at step \d, on rows row"):
        on_ranks(job_for(bench, changes, 2), bench.transcript)


def test_a_refusal_inside_the_ranks_keeps_its_exit_code(bench, on_ranks):
    changes = METHODS["grpo"] | {"train.method.adapter.target_modules": ["lm_head"]}
    with pytest.raises(UsageError, match="cannot adapt the output layer"):
        on_ranks(job_for(bench, changes, 2), bench.transcript)
