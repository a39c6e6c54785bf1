"""Primus needs a GPU. Here is all that lies around it, with a stand-in for its command."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.distributed import checkpoint
from transformers import AutoModelForCausalLM

from tests.bench import CPU, Bench
from tests.stages.train.backends.primus_stand_in import STEP
from tests.stages.train.backends.rig import MI300X, empty_environment, job_on, task_for
from tests.stages.train.rig import stored, token_rows
from tests.tiny import build_model
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.programs.install import install
from xtrain_dagster.programs.table import Program
from xtrain_dagster.stages.train.backends.architecture import architecture_of
from xtrain_dagster.stages.train.backends.build import build
from xtrain_dagster.stages.train.backends.trainers import megatron, primus

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed.checkpoint")

PRIMUS = {"train.backend": "primus", "train.precision": "bfloat16"}
FULL = {"train.method.kind": "full"}
SHAPES = {
    "self_attention.linear_qkv": (128, 64),
    "self_attention.linear_proj": (64, 64),
    "mlp.linear_fc1": (256, 64),
    "mlp.linear_fc2": (64, 128),
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    stand_in = Path(__file__).with_name("primus_stand_in.py")
    script = f'#!/bin/sh\nexec "{sys.executable}" "{stand_in}" "$@"\n'
    empty_environment(tmp_path / "primus", "primus", monkeypatch, script)
    monkeypatch.setenv("PREPARED", str(tmp_path / "prepared"))


def random_tensors():
    """Megatron's, for the tiny model: its weights, and an adapter of rank 16."""
    torch.manual_seed(0)
    shapes = {
        "embedding.word_embeddings.weight": (640, 64),
        "decoder.final_layernorm.weight": (64,),
    }
    for name, (rows, columns) in SHAPES.items():
        layer = f"decoder.layers.{name}"
        shapes[f"{layer}.weight"] = (2, rows, columns)
        shapes[f"{layer}.adapter.linear_in.weight"] = (2, 16, columns)
        shapes[f"{layer}.adapter.linear_out.weight"] = (2, rows, 16)
        if name.endswith(("qkv", "fc1")):
            shapes[f"{layer}.layer_norm_weight"] = (2, 64)
    shapes["optimizer.state.exp_avg.decoder.final_layernorm.weight"] = (64,)
    return {name: torch.randn(shape) * 0.1 for name, shape in shapes.items()}


def run(bench, changes=None, tensors=None, validation=None):
    checkpoint.save(tensors or random_tensors(), checkpoint_id="prepared", no_dist=True)
    job = job_on(bench, PRIMUS | (changes or {}), MI300X, validation=validation)
    job = replace(
        job,
        invocation=replace(job.invocation, device=CPU),
        pins=job.pins.model_copy(update={"dtype": "float32"}),
    )
    return stored(job, build(job, bench.transcript))


def call():
    return json.loads(Path("call.json").read_text())


def test_a_run_is_launched_read_and_converted(bench, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    done = run(bench, validation=token_rows(bench.model, "lora", 4, seed=1))
    assert call()["arguments"][-5:-1] == ["--", "train", "posttrain", "--config"]
    assert call()["environment"].items() >= {"GPUS_PER_NODE": "1", "HF_HUB_OFFLINE": "1"}.items()
    assert call()["environment"]["ROCR_VISIBLE_DEVICES"] == "5"
    assert done.curve() == pytest.approx([12 / step for step in range(1, 7)])
    assert done.curve("grad_norm") == [1.25] * 6
    assert [point["step"] for point in done.history.validations] == [2, 4, 6]
    assert (done.metrics["backend"], done.metrics["backend_version"]) == ("primus", "1.0")
    assert "primus's first loss was 12," in done.notices
    assert (done.path / "primus.yaml").exists()
    # A fused layer's change, unfused, is that of the adapter which PEFT loads.
    tensors, sizes = (
        random_tensors(),
        architecture_of(
            json.loads((bench.model / "config.json").read_text()), bench.invocation().recipe
        ),
    )
    fused = {
        f"decoder.layers.1.{name}.weight": 2
        * tensors[f"decoder.layers.{name}.adapter.linear_out.weight"][1]
        @ tensors[f"decoder.layers.{name}.adapter.linear_in.weight"][1]
        for name in SHAPES
    }
    adapted = AutoPeftModelForCausalLM.from_pretrained(done.path / "adapter").get_base_model()
    for name, change in megatron.to_transformers(fused, sizes).items():
        layer = adapted.get_submodule(name.removesuffix(".weight"))
        torch.testing.assert_close(layer.get_delta_weight("default"), change)


@pytest.mark.parametrize(("changes", "start"), [(FULL, 4), ({}, None)])
def test_after_a_failure_all_weights_resume_and_an_adapter_starts_again(
    bench, monkeypatch, changes, start
):
    monkeypatch.setenv("FAIL_AT", "6")
    with pytest.raises(
        StageError, match=r"(?s)status 1 after step 5 of 6.*invalid device function"
    ):
        run(bench, changes)
    assert len(list(bench.folder.glob("home/store/state/*/out/*/*/*/checkpoints/iter_*"))) == 1
    monkeypatch.delenv("FAIL_AT")
    done = run(bench, changes)
    assert (call()["overrides"]["ckpt_step"], call()["overrides"]["finetune"]) == (start, not start)
    assert done.curve() == pytest.approx([12 / step for step in range(1, 7)])


def test_a_checkpoint_that_lacks_a_tensor_is_refused(bench):
    tensors = random_tensors()
    del tensors["decoder.final_layernorm.weight"]
    with pytest.raises(StageError, match=r"do not fit the model.*model\.norm\.weight"):
        run(bench, FULL, tensors)


def test_its_rows_are_each_steps_padded_to_one_shape(bench):
    rows = token_rows(bench.model, "lora")
    changes = PRIMUS | {"train.batch.per_device": 6, "train.schedule.epochs": 1}
    task, _ = task_for(bench, "primus", changes, MI300X, rows=rows)
    task.prepare(None, 0)
    samples = np.load(task.work / "data" / "train.npy", allow_pickle=True)
    assert len(samples) == 18
    for sample, place in zip(samples, sum(task.feed.steps, []), strict=False):  # noqa: RUF017
        length = len(rows[place]["input_ids"])
        assert sample["input_ids"][:length].tolist() == rows[place]["input_ids"]
        assert sample["loss_mask"].tolist() == rows[place]["loss_mask"] + [False] * (128 - length)
    assert not any(sample["loss_mask"].any() for sample in samples[16:])


def test_a_step_that_logs_no_loss_has_diverged():
    read = primus.PrimusTask.read_event
    assert math.isnan(read(STEP.format(step=3, total=9, size=8, loss="")).figures["loss"])
    assert read("validation loss at iteration 3 | lm loss value: 1.0E+00 |") is None


@pytest.mark.backends
def test_megatrons_own_checkpoint_converts_to_a_model_with_megatrons_logits(tmp_path):
    place = install(Program("megatron-core", ("megatron-core==0.16.1",), beside=("psutil",)), print)
    kinds = {
        "llama": {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384},
        "qwen3": {"tie_word_embeddings": False, "head_dim": 32},
    }
    tasks = []
    for kind, settings in kinds.items():
        bench = Bench(tmp_path, build_model(tmp_path / kind, kind, **settings))
        tasks.append(task := task_for(bench, "primus", PRIMUS | FULL, MI300X)[0])
        overrides = task.translate()["modules"]["post_trainer"]["overrides"]
        (task.work / "overrides.json").write_text(json.dumps(overrides))
    command = [place.python, "-I", Path(__file__).with_name("real_megatron.py")]
    subprocess.run([*command, *(task.work for task in tasks)], check=True, timeout=300)
    for task in tasks:
        model = AutoModelForCausalLM.from_pretrained(task.work / "base")
        found = model.load_state_dict(task.read_weights(task.work / "checkpoint"), strict=False)
        assert (set(found.missing_keys) - {"lm_head.weight"}, found.unexpected_keys) == (set(), [])
        ids, logits = torch.load(task.work / "logits.pt")
        torch.testing.assert_close(model(ids).logits, logits[..., :512], rtol=1e-3, atol=1e-3)
