import os

import pytest


@pytest.fixture(autouse=True)
def _no_environments_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("backends"):
        for name in [name for name in os.environ if name.startswith("XTRAIN_BACKEND")]:
            monkeypatch.delenv(name)
