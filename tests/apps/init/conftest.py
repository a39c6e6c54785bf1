import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch, tmp_path):
    """`init` looks its model up."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(autouse=True)
def _room_for_a_teacher(monkeypatch):
    monkeypatch.setattr("xtrain_dagster.runtime.detection.host_memory", lambda: 16 * 2**30)
