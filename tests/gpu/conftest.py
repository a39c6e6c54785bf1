"""`make test-gpu`. With XTRAIN_REHEARSE=1 the CPU plays the cards, which checks the tests."""

import os

import pytest

from tests.stages.train.conftest import bench_of, family_model  # noqa: F401
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.runtime import detection


@pytest.fixture(scope="session")
def cards():
    if not (found := detection.best_of(RocmGpu().pool())) or found[0].device.torch_name != "cuda":
        pytest.skip(f"needs a ROCm or CUDA card, and this machine has: {RocmGpu().describe()[1]}")
    return found


@pytest.fixture(scope="session")
def device(request):
    """With the number of them."""
    if os.environ.get("XTRAIN_REHEARSE") == "1":
        return detection.cpu().model_copy(update={"count": 2})
    found = request.getfixturevalue("cards")
    return found[0].device.model_copy(update={"count": len(found)})


@pytest.fixture
def several(device):
    if device.count < 2:
        pytest.skip("needs two or more cards in the training pool")
    return device.count
