import os
import shutil
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.bench import Bench
from tests.llama import first_gguf_release, released_gguf, tiny_gguf  # noqa: F401
from tests.tiny import build_model
from tests.webhook import listening
from xtrain_dagster.base import retrying

if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that share a core mostly wait for one another.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_PROC_BIND="false")

if find_spec("hypothesis"):  # The GPU kit has no room for it, and its tests do without.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=50
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("tiny-llama"))


def _work_in(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XTRAIN_HOME", str(folder / "home"))
    monkeypatch.setenv("XTRAIN_RECIPES", str(folder / "recipes"))
    monkeypatch.delenv("XTRAIN_SEND", raising=False)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch, request):
    _work_in(tmp_path, monkeypatch)
    # Tests of installing would replace the environments there.
    if not any(map(request.node.get_closest_marker, ("backends", "gpu", "llama"))):
        monkeypatch.delenv("XTRAIN_BACKENDS", raising=False)
        monkeypatch.delenv("XTRAIN_BACKEND_LLAMA_CPP", raising=False)


@pytest.fixture
def webhook(monkeypatch):
    """A loopback server whose addresses are in HOOK and BEAT."""
    with listening() as server:
        monkeypatch.setenv("HOOK", f"{server.address}/hook/s3cret")
        monkeypatch.setenv("BEAT", f"{server.address}/beat")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which pass at once on the clock that the policy reads."""
    taken, clock = [], time.monotonic
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=taken.append))
    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: clock() + sum(taken)))
    monkeypatch.setattr(retrying, "_not_before", {})
    return taken


@pytest.fixture
def bench(tmp_path, tiny_model):
    return Bench(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def _first_release(tmp_path_factory, tiny_model):
    from tests.product import built, gated_recipe, run_here

    folder = tmp_path_factory.mktemp("released")
    with pytest.MonkeyPatch.context() as patch:
        _work_in(folder, patch)
        built(run_here(gated_recipe(Bench(folder, tiny_model))))
    return folder


@pytest.fixture
def released(bench, _first_release):
    """The bench, with the recipe `tiny` and its release 1, in a home that has been moved."""
    shutil.copytree(_first_release, bench.folder, symlinks=True, dirs_exist_ok=True)
    return bench
