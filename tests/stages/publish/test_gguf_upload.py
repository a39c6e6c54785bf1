import pytest
from huggingface_hub import snapshot_download

from tests.llama import GGUF_RELEASE
from tests.product import xtrain_json
from tests.stages.publish.hub import REPO
from tests.stages.publish.test_other_line import ONLY_HUB


@pytest.mark.llama
@pytest.mark.slow
def test_a_gguf_release_takes_the_place_of_safetensors_on_the_hub(released, world, capsys):
    world.recipe(without=ONLY_HUB)
    assert world.send().ok
    assert "model.safetensors" in world.hub.files
    world.recipe(GGUF_RELEASE, without=ONLY_HUB)
    outcome = world.send(only=[])
    assert outcome.ok, outcome.error
    assert "model.safetensors" not in world.hub.files
    copy = world.bench.folder / "from-hub"
    snapshot_download(REPO, endpoint=world.hub.address, local_dir=copy, cache_dir="cache")
    assert (copy / "model.gguf").read_bytes() == (world.release / "model/model.gguf").read_bytes()
    assert xtrain_json(capsys, "verify", copy)[0] == 0
