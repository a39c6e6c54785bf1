import pytest

from tests.apps.serving.capture.capturing import capturing
from xtrain_dagster.apps.serving.capture import settings, writer


@pytest.fixture
def ports(bench, _first_release, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_SECONDS", 0.02)
    monkeypatch.setattr(settings, "SAVING_SECONDS", 0.02)
    with capturing(bench, _first_release) as ports:
        yield ports
