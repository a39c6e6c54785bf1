"""Tiny GGUF models and a tiny GGUF release, for the tests with the marker `llama`.

conftest.py imports the fixtures.
"""

import shutil

import pytest

from tests.bench import Bench
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.recipe.schema import Model

GGUF_RELEASE = {
    "quantize.enabled": True,
    "quantize.scheme": "gguf_q8_0",
    "quantize.threshold_pct": -10,
    "data.labels": "auto",
}
"""Changes for `gated_recipe`."""


def weights_at(folder):
    return Weights(name=folder.name, identity=str(folder), folder=folder)


def export_gguf(model, folder, scheme="gguf_f16"):
    """Fills `folder` as a release's `model/`, from a transformers folder. It takes some seconds."""
    from xtrain_dagster.models.stopping import stop_tokens
    from xtrain_dagster.models.tokenizer import load_tokenizer
    from xtrain_dagster.stages.quantize.gguf.convert import convert
    from xtrain_dagster.stages.quantize.gguf.metadata import wanted_metadata
    from xtrain_dagster.stages.quantize.gguf.schemes import SCHEMES

    tokenizer = load_tokenizer(weights_at(model), Model(name=str(model)))
    source = shutil.copytree(model, folder.with_name(f"{folder.name}-source"))
    tokenizer.save_pretrained(source)
    metadata = wanted_metadata(tokenizer, stop_tokens(weights_at(model), tokenizer), chat=True)
    llama = require_llama_cpp("This test", converts=True)
    convert(llama, SCHEMES[scheme], source, tokenizer, metadata, folder)
    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory, tiny_model):
    """The folder of the untrained `tiny_model` as gguf_f16."""
    return export_gguf(tiny_model, tmp_path_factory.mktemp("tiny-gguf") / "model")


@pytest.fixture(scope="session")
def first_gguf_release(tmp_path_factory, tiny_model):
    """A folder with `home` and `recipes`. Copy it before changing anything."""
    from tests.product import built, gated_recipe, run_here

    folder = tmp_path_factory.mktemp("released-gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XTRAIN_HOME", str(folder / "home"))
        patch.setenv("XTRAIN_RECIPES", str(folder / "recipes"))
        patch.delenv("XTRAIN_SEND", raising=False)
        built(run_here(gated_recipe(Bench(folder, tiny_model), GGUF_RELEASE)))
    return folder


@pytest.fixture
def released_gguf(bench, first_gguf_release):
    """The bench, with the recipe `tiny` and its release 1: gguf_q8_0, trained, with labels."""
    shutil.copytree(first_gguf_release, bench.folder, symlinks=True, dirs_exist_ok=True)
    return bench
