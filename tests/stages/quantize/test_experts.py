import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.product import GATED
from tests.tiny import build_model
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.inference.placing import place_copies
from xtrain_dagster.models.fp8 import FP8, Fp8Linear
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.mixtures import has_experts
from xtrain_dagster.models.quark import prepare_quark, register_experts
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.quantize import export as exporting
from xtrain_dagster.stages.quantize.saved import check_saved
from xtrain_dagster.stages.quantize.schemes import Scheme
from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS

IDS = torch.randint(3, 500, (16, 24), generator=torch.Generator().manual_seed(0))
PTPC = Scheme("ptpc_fp8")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIZES = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


def mixture(tmp_path, model_type):
    return build_model(tmp_path / "base", model_type, **SIZES[model_type])


def export(base, folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    exporting.export(model, PTPC, [], torch.bfloat16, folder)
    return Weights(name="export", identity="", folder=folder)


def logits_and_routes(model):
    routes = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda *call: routes.append(call[2][2].sort().values))
    logits = model(IDS).logits.flatten(0, 1)
    return logits, torch.cat(routes, -1)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("qwen3_moe", torch.bfloat16), ("qwen2_moe", torch.float32), ("mixtral", torch.float32)],
)
@torch.no_grad()
def test_experts_are_saved_in_fp8_and_reload_close_to_the_unquantized(tmp_path, model_type, dtype):
    base = mixture(tmp_path, model_type)
    weights = export(base, tmp_path / "export", dtype)
    before, after = (load_file(each / "model.safetensors") for each in (base, weights.folder))
    assert {name.removesuffix("_scale") for name in after} == before.keys()
    experts = [name for name in before if ".experts." in name]
    assert len(experts) == 2 * 4 * 3
    for name in experts:
        assert after[name].dtype == FP8
        widened = after[name].float() * after[f"{name}_scale"].float()[:, None]
        assert (widened - before[name]).norm() / before[name].norm() < 2**-4  # Half a step.
    settings = json.loads((weights.folder / "config.json").read_text())["quantization_config"]
    routers = [name for name in before if name.endswith(".gate.weight")]
    assert [after[name].dtype for name in routers] == [torch.bfloat16] * 2
    assert {name.removesuffix(".weight") for name in routers} <= set(settings["exclude"])

    model, _ = place_copies(load_model(weights, dtype), [["cpu"], ["cpu"]])
    rounding = [layer for layer in model.modules() if isinstance(layer, Fp8Linear)]
    assert len(rounding) == sum(tensor.dtype == FP8 for tensor in after.values())
    ours, our_routes = logits_and_routes(model)
    plain, routes = logits_and_routes(AutoModelForCausalLM.from_pretrained(base))
    # A random router has near ties, which any rounding tips. The rest have a dense model's bound.
    same = (our_routes == routes).all(-1)
    assert same.float().mean() > 0.85
    assert 0.01 < (ours - plain)[same].norm() / plain[same].norm() < 0.15


def test_a_trained_mixtures_export_scores_as_the_unquantized_model(released, tmp_path):
    changes = {"quantize.enabled": True, "model.name": str(mixture(tmp_path, "mixtral"))}
    result = released.build("quantized_weights", GATED | changes, "mixture")["quantized_weights"]
    metrics = result.output.metrics
    assert metrics["verdict"] == "pass"
    expert_weights = 2 * 4 * 3 * 64 * 128  # Each is a byte smaller.
    assert metrics["unquantized_bytes"] - metrics["bytes"] > expert_weights
    topics = metrics["tasks"]["topics"]
    assert topics["score"] == pytest.approx(topics["unquantized"], rel=0.05)


def test_quark_is_told_of_a_models_experts(tmp_path, monkeypatch):
    prepare_quark()
    from quark.torch.utils.llm.module_replacement import PREPROCESS_REGISTRY, quark_experts

    model = AutoModelForCausalLM.from_pretrained(mixture(tmp_path, "mixtral"))
    fused = type(model.model.layers[0].mlp.experts)
    monkeypatch.delitem(PREPROCESS_REGISTRY, fused, raising=False)
    register_experts(model)
    assert PREPROCESS_REGISTRY[fused] is quark_experts.QuarkExperts


def test_experts_that_stay_fused_fail_the_export_but_such_a_release_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "split_experts", lambda model: None)
    base, folder = mixture(tmp_path, "qwen3_moe"), tmp_path / "export"
    with pytest.raises(StageError, match=r"layers\.0\.mlp\.experts\.gate_up_proj is ptpc_fp8"):
        export(base, folder)
    stored = load_model(Weights(name="release", identity="", folder=folder), torch.float32)
    plain = AutoModelForCausalLM.from_pretrained(base)
    ours, theirs = (each.model.layers[1].mlp.experts.down_proj for each in (stored, plain))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=2**-7)


@pytest.mark.parametrize("fault", ["unquantized", "no scale"])
def test_a_dense_layer_that_is_not_as_the_config_says_is_found(tiny_model, tmp_path, fault):
    export(tiny_model, tmp_path)
    name, tensors = "model.layers.1.mlp.up_proj.weight", load_file(tmp_path / "model.safetensors")
    if fault == "unquantized":
        tensors[name] = tensors[name].bfloat16()
    else:
        del tensors[f"{name}_scale"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StageError, match=f"{name} is ptpc_fp8"):
        check_saved(tmp_path, ["lm_head.weight", name], PTPC)


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("olmoe", {}, "the experts of a olmoe model cannot"),
        ("mixtral", {"quantize.ptpc": False}, "cannot be quantized to fp8"),
        ("qwen3_moe", {"quantize.scheme": "quark_mxfp4"}, "cannot be quantized to mxfp4"),
        ("qwen3_moe", {"quantize.scheme": "gptq_rocm"}, "cannot be quantized to int4"),
    ],
)
def test_other_mixtures_and_schemes_are_refused_by_the_pin(
    bench, tmp_path, model_type, changes, words
):
    invocation = bench.invocation({"model.name": str(mixture(tmp_path, model_type))} | changes)
    with pytest.raises(UsageError, match=words):
        QUANTIZED_WEIGHTS.pin(invocation)


def test_experts_are_found_however_a_config_counts_them():
    assert has_experts({"n_routed_experts": 64})
    assert has_experts({"ffn_config": {"moe_num_experts": 16}})
    assert not has_experts({"num_local_experts": 0, "num_experts": None, "num_experts_per_tok": 2})


def test_only_a_mixtures_key_names_its_experts(bench, tmp_path):
    changes = {"model.name": str(mixture(tmp_path, "qwen3_moe"))}
    dense, mixed = (QUANTIZED_WEIGHTS.pin(bench.invocation(each)) for each in ({}, changes))
    assert dense.export == {}
    assert mixed.export == {"the experts' format": "quantized"}
    assert mixed.export.items() <= mixed.content().items()
