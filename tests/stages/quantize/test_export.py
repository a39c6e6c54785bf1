import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.tiny import build_model
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.evaluation import Quantize
from xtrain_dagster.stages.quantize.export import export
from xtrain_dagster.stages.quantize.schemes import choose_scheme

IDS = torch.randint(3, 500, (16, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("model_type", "settings", "name", "bits", "error"),
    [
        ("llama", {}, "ptpc_fp8", 8, 0.15),
        ("llama", {"ptpc": False}, "fp8", 8, 0.15),
        ("llama", {"scheme": "quark_mxfp4"}, "mxfp4", 4, 0.6),
        ("llama", {"scheme": "gptq_rocm"}, "int4_wo_64", 4, 0.35),
        ("qwen3", {"scheme": "gptq_rocm"}, "int4_wo_64", 4, 0.35),
        ("qwen2", {}, "ptpc_fp8", 8, 0.15),
    ],
)
@torch.no_grad()
def test_a_reloaded_export_computes_in_a_batch_what_quark_does_row_by_row(
    tmp_path, model_type, settings, name, bits, error
):
    model = AutoModelForCausalLM.from_pretrained(build_model(tmp_path / "base", model_type))
    before = model(IDS).logits
    scheme = choose_scheme(Quantize(**settings), model.config.to_dict())
    folder = tmp_path / "export"
    uneven = [row[: 24 - n % 5] for n, row in enumerate(IDS.tolist())]
    export(model, scheme, uneven if scheme.calibrated else [], torch.bfloat16, folder)

    tensors = load_file(folder / "model.safetensors")
    assert scheme.name == name
    assert tensors["model.layers.0.mlp.up_proj.weight"].nbytes == 128 * 64 * bits // 8
    assert tensors["model.embed_tokens.weight"].dtype == torch.bfloat16
    ours = load_model(Weights(name="export", identity="", folder=folder), torch.float32)(IDS).logits
    assert 0.01 < (ours - before).norm() / before.norm() < error
    quarks = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    by_row = torch.cat([quarks(row[None]).logits for row in IDS])
    # A last bit can tip a rounding, so a few rows may differ by a step of the format.
    assert (ours - by_row).abs().amax((1, 2)).median() < 1e-4


@pytest.mark.parametrize(("width", "name"), [(4096, "int4_wo_128"), (576, "int4_wo_64")])
def test_gptq_takes_the_largest_group_that_divides_every_layer(width, name):
    config = {"hidden_size": width, "intermediate_size": 1536}
    assert choose_scheme(Quantize(scheme="gptq_rocm"), config).name == name


def test_layers_that_no_group_divides_are_refused():
    with pytest.raises(UsageError, match="divides by 32, and this model's are 72"):
        choose_scheme(Quantize(scheme="quark_mxfp4"), {"hidden_size": 72})
