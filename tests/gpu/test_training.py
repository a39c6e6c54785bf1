"""Training on one card against the CPU, and on all the cards against one."""

import json
import math

import pytest

from tests.gpu.worker import in_worker
from tests.paths import ROOT
from tests.product import gated_recipe, xtrain
from tests.stages.train.ranks.runs import (
    ADAM,
    FSDP,
    KIND,
    METHODS,
    assert_alike,
    build,
    job_for,
)
from xtrain_dagster.base.errors import StageError

pytestmark = pytest.mark.gpu

FULL = {KIND: "full"}
SHARDINGS = {
    "offloaded": {"train.fsdp.cpu_offload": True},
    "one unit": {"train.fsdp.auto_wrap": False},
    "thrifty": {"train.fsdp.memory_efficient_wrap": True, "train.gradient_checkpointing": True},
}


@pytest.fixture(autouse=True)
def _workers_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def require_packages(changes):
    if changes.get(KIND) == "qlora":
        pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_on_a_card_what_it_learns_on_the_cpu(device, bench, method):
    require_packages(METHODS[method])
    run = in_worker(job_for(bench, METHODS[method], device=device))
    assert (run.metrics["device"], run.metrics["path"]) == (device.kind, "fast")
    if method in ("grpo", "gspo"):  # A card draws other random numbers, and so other replies.
        assert 0 < max(run.curve("reward")) <= 1
        assert max(run.curve("grad_norm")) > 1e-3
    else:
        on_cpu = build(job_for(bench, METHODS[method]), bench.transcript)
        assert run.curve() == pytest.approx(on_cpu.curve(), rel=0.03 if method == "qlora" else 2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma2_capped"])
def test_half_precision_stays_close_to_full(device, bench_of, family, dtype):
    bench = bench_of(family)
    run = in_worker(job_for(bench, {}, device=device, dtype=dtype))
    assert run.metrics["dtype"] == dtype
    # In float16 the first steps may be skipped, while the loss's scale comes down.
    assert run.curve()[0] == pytest.approx(
        build(job_for(bench, {}), bench.transcript).curve()[0], rel=0.03
    )
    assert all(map(math.isfinite, run.curve()))


def test_a_stopped_run_resumes_on_a_card(device, bench):
    changes = ADAM | {"train.schedule.epochs": 2}
    whole = in_worker(job_for(bench, changes, device=device))
    with pytest.raises(StageError, match="stopped after step 2"):
        in_worker(job_for(bench, changes, device=device), "tests.gpu.builds:stopping")
    resumed = in_worker(job_for(bench, changes, device=device), transcript=bench.transcript)
    assert "Resuming after step 2 of 6." in bench.transcript.lines
    assert_alike(resumed, whole, tolerance=2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_ddp_and_fsdp_on_all_the_cards_give_one_cards_loss(device, several, bench, method):
    require_packages(METHODS[method])
    alone = in_worker(job_for(bench, METHODS[method], device=device))
    for spread in ({}, FSDP):
        run = in_worker(job_for(bench, METHODS[method] | spread, several, device))
        assert run.metrics["devices"] == several
        assert run.curve() == pytest.approx(alone.curve(), rel=5e-3, abs=1e-4)
        assert run.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=0.02, abs=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("sharding", SHARDINGS.values(), ids=SHARDINGS)
def test_each_way_to_shard_works_in_half_precision(device, several, bench_of, sharding, dtype):
    bench = bench_of("qwen2")
    alone = in_worker(job_for(bench, FULL, device=device, dtype=dtype))
    run = in_worker(job_for(bench, FULL | FSDP | sharding, several, device, dtype))
    assert run.curve() == pytest.approx(alone.curve(), rel=0.05)


def test_losing_a_rank_stops_all_and_one_card_finishes_their_shards(device, several, bench):
    changes = FULL | ADAM | {"train.schedule.epochs": 2, "train.save_steps": 1}
    whole = in_worker(job_for(bench, changes, device=device))
    job = job_for(bench, changes | FSDP, several, device, key="k")
    with pytest.raises(StageError, match="A rank was killed or lost"):
        in_worker(job, "tests.gpu.builds:losing_a_rank")
    resumed = in_worker(
        job_for(bench, changes, device=device, key="k"), transcript=bench.transcript
    )
    assert any(line.startswith("Resuming after step") for line in bench.transcript.lines)
    assert resumed.curve() == pytest.approx(whole.curve(), rel=5e-3)


@pytest.mark.parametrize("quantized", [False, True], ids=["merged", "fp8"])
def test_a_recipe_is_tuned_trained_judged_released_and_answers(device, bench, quantized):
    if quantized:
        pytest.importorskip("quark")
    changes = {
        "hardware.gpus": "auto",
        "train.backend": "trl_local",
        "train.precision": "bfloat16",
        "train.batch.global_size": 8,
        "autotune.enabled": True,
        "autotune.budget_seconds": 10 if quantized else 60,
        "quantize.enabled": quantized,
    }
    done = xtrain("run", gated_recipe(bench, changes), "--json")
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert stages["checkpoint"]["metrics"]["device"] == device.kind
    assert stages["eval_report"]["metrics"]["tasks"]["topics"]["delta"] > 20
    answer = xtrain("chat", "tiny", "red old big otter")
    assert answer.stdout.strip() in ("animal", "fruit", "tool"), answer.stderr
