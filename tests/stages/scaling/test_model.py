import numpy as np
import pytest
import torch

from tests.stages.scaling.configs import example, tiny
from xtrain_dagster.stages.scaling.config import AdamW, Experiment, Sgd
from xtrain_dagster.stages.scaling.model import build_model
from xtrain_dagster.stages.scaling.optimizer import make_optimizer
from xtrain_dagster.stages.scaling.sequences import cut


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def test_the_example_builds_with_its_parameters_and_initial_weights():
    model = build_model(Experiment.model_validate(example()).architecture_config, 0)
    assert count(model) == 51_389_888
    assert model.config.rope_parameters["rope_theta"] == 1e6
    for name, weight in model.state_dict().items():
        if "norm" in name:
            assert (weight == 1).all()
        elif "embed" in name:
            assert weight.std().item() == pytest.approx(1, rel=0.01)
        else:
            bound = weight.shape[1] ** -0.5
            assert 0.999 * bound < weight.abs().max() <= bound * 1.000001
            assert weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.01)


def test_a_tied_model_with_biases_has_the_formulas_count_and_keeps_its_embedding():
    tied = {"model.tie_word_embeddings": True}
    assert Experiment.model_validate(example(tied)).parameters == 37_053_888
    config = tiny(tied | {"model.attention_bias": True})
    model = build_model(config.architecture_config, 0)
    assert count(model) == config.parameters
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.std().item() == pytest.approx(1, rel=0.1)


def test_the_seed_alone_decides_the_weights():
    first, again, other = (build_model(tiny().architecture_config, seed) for seed in (3, 3, 4))
    assert all(map(torch.equal, first.parameters(), again.parameters()))
    assert not torch.equal(first.lm_head.weight, other.lm_head.weight)


def stepped(settings, gradients):
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = make_optimizer([weight], settings)
    for gradient in gradients:
        weight.grad = torch.from_numpy(gradient)
        optimizer.step()
    return weight.detach().numpy()


def test_adamw_has_its_term_under_the_root_and_decays_vectors_too():
    gradients = np.random.default_rng(0).normal(0, 1e-4, (5, 3))
    weight, mean, square = np.ones(3), 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient**2
        scale = np.sqrt(square / (1 - 0.95**step) + 1e-8) + 1e-8
        weight = weight - 3e-4 * (mean / (1 - 0.9**step) / scale + 0.01 * weight)
    assert stepped(AdamW(), gradients) == pytest.approx(weight, abs=1e-14)
    assert stepped(AdamW(eps_root=0), gradients) != pytest.approx(weight, abs=1e-5)


def test_sgd_has_no_momentum_and_no_decay():
    gradients = np.array([[1.0, 2, 0], [1, 0, 0]])
    settings = Sgd(lr_scheduler={"peak_value": 0.1})
    assert stepped(settings, gradients) == pytest.approx([0.8, 0.8, 1])


@pytest.mark.parametrize("cuts", [[], [1, 2, 513], [512, 1024, 1025], [700, 700, 2000]])
def test_each_token_is_an_input_once_and_a_target_once(cuts):
    parts = np.split(np.arange(2600, dtype=np.int32), cuts)
    rows = [row for batch in cut(parts, "train") for row in batch.to_pylist()]
    assert [token for row in rows for token in row["input_ids"][:-1]] == [*range(2560)]
    assert [token for row in rows for token in row["input_ids"][1:]] == [*range(1, 2561)]
    assert [row["id"] for row in rows] == [f"train-{number}" for number in range(5)]
