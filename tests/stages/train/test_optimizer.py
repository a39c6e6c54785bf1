import pytest
import torch
from transformers import get_scheduler

from xtrain_dagster.recipe.train import Optimizer, Train
from xtrain_dagster.stages.train.optimizer import learning_rate, make_optimizer


def rates(total, lr_min=0.0, **schedule):
    train = Train(optimizer={"lr": 1.0, "lr_min": lr_min}, schedule=schedule)
    return [learning_rate(train, step, total) for step in range(total)]


@pytest.mark.parametrize(
    ("kind", "name", "extra"),
    [
        ("cosine", "cosine", {}),
        ("linear", "linear", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 5}),
    ],
)
def test_after_warm_up_a_schedule_is_that_of_transformers(kind, name, extra):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    factor = get_scheduler(name, optimizer, 4, 40, extra).lr_lambdas[0]
    expected = [0.2, 0.4, 0.6, 0.8, *map(factor, range(4, 40))]
    assert rates(40, type=kind, warmup_ratio=0.1) == pytest.approx(expected)


def test_a_warm_up_ratio_of_one_lasts_the_whole_run():
    assert rates(3, warmup_ratio=1.0) == [0.25, 0.5, 0.75]


def test_the_schedule_decays_towards_its_floor():
    assert rates(4, 0.2, type="linear", warmup_steps=0) == pytest.approx([1, 0.8, 0.6, 0.4])


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant", "wsd"])
def test_a_run_of_one_step_still_learns(kind):
    assert rates(1, type=kind)[0] > 0


@pytest.mark.parametrize(
    ("name", "matrix", "vector"),
    [
        ("adamw_torch_fused", 1.8, 1.9),
        ("adamw_torch", 1.8, 1.9),
        ("adamw_8bit", 1.8, 1.9),
        ("adafactor", 1.8, 1.9),
        ("lion", 1.8, 1.9),
        ("adam", 1.9, 1.9),
        ("sgd", 1.6, 1.7),
    ],
)
def test_the_first_step_is_the_one_done_by_hand_and_decays_only_matrices(name, matrix, vector):
    """Weights of 2 with gradients of 3, a rate of 0.1 and a decay of 0.5."""
    weights = [torch.nn.Parameter(torch.full(shape, 2.0)) for shape in ((2, 2), (2,))]
    optimizer = make_optimizer(weights, Optimizer(name=name, lr=0.1, weight_decay=0.5))
    for weight in weights:
        weight.grad = torch.full_like(weight, 3.0)
    optimizer.step()
    assert [weight.mean().item() for weight in weights] == pytest.approx(
        [matrix, vector], abs=0.006
    )
