"""What can be checked of other devices without having one."""

import pytest
import torch
from peft import PeftModel

from tests.bench import CPU
from tests.stages.train.rig import objective_for, token_rows
from xtrain_dagster.stages.train import learner
from xtrain_dagster.stages.train.objectives import reinforcement
from xtrain_dagster.stages.train.plan import Tuning
from xtrain_dagster.stages.train.precision import compute_dtype


def test_mps_gets_float32_no_device_map_and_the_model_after_peft_has_wrapped_it(bench, monkeypatch):
    invocation = bench.invocation({"train.precision": "bfloat16"})
    mps, load, seen = CPU.model_copy(update={"kind": "mps"}), learner.load_model, []

    def watched(*arguments, **options):
        assert "device_map" not in options
        return load(*arguments, **options)

    monkeypatch.setattr(learner, "load_model", watched)
    monkeypatch.setattr(PeftModel, "to", lambda _, device: seen.append(device.type))
    dtype = compute_dtype(invocation.recipe, mps)
    tuning = Tuning(micro_batch_tokens=64, recompute_above=0, threads=1)
    loaded = learner.load_learner(invocation.recipe, invocation.base_model(), mps, dtype, tuning)
    with loaded.autocast():
        assert not torch.is_autocast_enabled("cpu")
    assert (dtype, seen) == ("float32", ["mps"])


@pytest.mark.parametrize(
    ("device", "installed", "used"), [("cuda", 1, True), ("cuda", None, False), ("cpu", 1, False)]
)
def test_replies_come_from_vllm_on_a_gpu_that_has_it(bench, monkeypatch, device, installed, used):
    class AskedError(Exception):
        pass

    def make_trainer(_, __, ___, settings, **____):
        raise AskedError(settings["use_vllm"])

    def on_device(setup):
        setup.path.learner.device = torch.device(device)
        return reinforcement.GroupRelative(setup)

    monkeypatch.setattr(reinforcement, "find_spec", lambda _: installed)
    monkeypatch.setattr(reinforcement, "make_trainer", make_trainer)
    monkeypatch.setattr("tests.stages.train.rig.make_objective", on_device)
    with pytest.raises(AskedError, match=str(used)):
        objective_for(bench, {"train.method.kind": "gspo"}, token_rows(bench.model, "gspo"))
