"""A model on the Hub is replaced only by a release of the recipe and home that put it there."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.product import run_here, xtrain_json
from tests.stages.publish.hub import REPO
from xtrain_dagster.releases.envelope import Envelope
from xtrain_dagster.releases.receipt import read_receipt

ONLY_HUB = ["lighthouse", "mindx", "agenticplace", "bankon"]


def other_release(world, recipe="support"):
    own = Envelope.parse((world.release / "receipt.json").read_bytes())
    fields = json.loads(own.payload)
    fields["predicate"] |= {"recipe_name": recipe, "created_at": "2025-03-04T05:06:07Z"}
    receipt = Envelope(json.dumps(fields).encode(), own.signature)
    return {"receipt.json": bytes(receipt), "model.safetensors": b"theirs"}


def uploads(world):
    routes = [route for route in world.hub.requests if not route.startswith(("GET", "HEAD"))]
    return [route for route in routes if route != "POST /api/repos/create"]


def holds_the_live_release(world):
    return world.hub.files["receipt.json"] == (world.release / "receipt.json").read_bytes()


@pytest.mark.parametrize("recipe", ["support", "tiny"], ids=["another recipe", "another home"])
def test_another_lines_model_stays_until_its_receipt_is_deleted(released, world, recipe):
    world.recipe(without=["lighthouse", "agenticplace", "bankon"])
    world.hub.push(other_release(world, recipe))
    outcome = world.send()
    assert f"{REPO} holds a model of the recipe '{recipe}', made on 2025-03-04" in outcome.error
    assert "Name another repository" in outcome.error
    assert "delete receipt.json from the repository" in outcome.error
    assert (outcome.exit_code, world.ledger["hf"]["status"]) == (1, "failed")
    assert world.hub.requests.count("POST /api/repos/create") == 1, "it is not tried again"
    assert uploads(world) == world.mindx.requests == []

    world.hub.push({"receipt.json": None})
    assert world.send().ok
    assert holds_the_live_release(world)


@pytest.mark.publishing
def test_a_renamed_recipe_does_not_replace_what_it_sent_under_its_old_name(released, world):
    path = world.recipe(without=ONLY_HUB)
    assert world.send().ok
    outcome = run_here(shutil.copy(path, path.with_stem("renamed")), send=True)
    assert "of the recipe 'tiny'" in outcome.error
    assert "no release of renamed in this home" in outcome.error
    assert world.hub.commits == ["Release 1 of tiny"]


def test_a_recipe_replaces_its_own_earlier_release(released, world):
    world.recipe(without=ONLY_HUB)
    assert world.send().ok
    first = read_receipt(world.release)
    assert world.send(only=[], overrides={"serve.port": 9001}).ok
    assert world.hub.commits == ["Release 1 of tiny", "Release 2 of tiny"]
    copy = world.bench.folder / "from-hub"
    snapshot_download(REPO, endpoint=world.hub.address, local_dir=copy, cache_dir="cache")
    assert read_receipt(copy) == read_receipt(world.release) != first


def test_a_damaged_receipt_is_not_taken_for_none(released, world):
    world.recipe(without=ONLY_HUB)
    world.hub.push({"receipt.json": b"\xff{"})
    assert "a receipt.json that this xtrain cannot make sense of" in world.send().error
    assert uploads(world) == []


@pytest.mark.parametrize(
    ("route", "fault", "tries"),
    [("HEAD", "403", 1), ("HEAD", "404", 1), ("HEAD", "503", 4), ("GET /api/resolve", "500", 4)],
)
def test_nothing_is_uploaded_while_the_receipt_cannot_be_had(released, world, route, fault, tries):
    world.recipe(without=ONLY_HUB)
    world.hub.push({"receipt.json": (world.release / "receipt.json").read_bytes()})
    world.hub.faults[route] = [fault] * 20
    assert f"cannot read receipt.json in {REPO}, so nothing was uploaded" in world.send().error
    assert world.hub.requests.count("POST /api/repos/create") == tries
    assert (uploads(world), world.ledger["hf"]["status"]) == ([], "failed")


def test_a_model_that_arrives_during_the_upload_stays(released, world):
    world.recipe(without=ONLY_HUB)
    answer, theirs = world.hub.answer, other_release(world)

    def overtaken(request):
        if "/commit/" in request.route and not world.hub.commits:
            world.hub.push(theirs)
        return answer(request)

    world.hub.answer = overtaken
    assert "of the recipe 'support'" in world.send().error
    assert world.hub.files["model.safetensors"] == b"theirs"


def test_the_hub_gets_an_earlier_release_again_only_when_asked(released, world, capsys):
    world.recipe(without=ONLY_HUB)
    assert world.send().ok
    assert world.send(only=[], overrides={"serve.port": 9001}).ok
    world.requests()
    assert (xtrain_json(capsys, "rollback", "tiny")[0], world.requests()) == (0, [])
    assert xtrain_json(capsys, "rollback", "tiny", "--to", 1, "--send")[0] == 0
    assert world.hub.commits == [f"Release {number} of tiny" for number in (1, 2, 1)]
    assert holds_the_live_release(world)
