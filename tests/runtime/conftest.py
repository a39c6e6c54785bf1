import pytest

from tests.runtime.machines import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with a ROCm build of torch, and no cards yet."""
    return Machine(tmp_path / "machine", monkeypatch)


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch, {"cuda": "13.0"})
