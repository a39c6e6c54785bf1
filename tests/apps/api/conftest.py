import pytest

from tests.apps.api.rig import Api, Works


@pytest.fixture
def api(tmp_path, monkeypatch):
    """The routes alone. Its model, `tiny`, is a config.json and nothing more."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.9:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    return Api(tmp_path)


@pytest.fixture
def works(api, monkeypatch):
    """The dispatcher and a real Dagster instance, with runs executed in this process."""
    from xtrain_dagster.launching.instance import open_instance
    from xtrain_dagster.resources.launcher import InProcessLauncher, WorkerLauncher

    monkeypatch.setattr(WorkerLauncher, "run", InProcessLauncher.run)
    with open_instance(api.home) as instance:
        yield Works(api, instance)
