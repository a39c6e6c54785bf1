"""Whatever befalls a request, the release ends up published once."""

import signal
import subprocess

import pytest

from tests.product import XTRAIN, xtrain_json
from tests.stages.publish.hub import REPO

IMPATIENT = {"publish.timeout_seconds": 2, "publish.mindx.fallback_model": REPO}


def at_each_destination(world, faults):
    world.hub.faults["/commit/"] = [*faults]
    world.lighthouse.faults["POST"] = [*faults]
    world.mindx.faults.update(POST=[*faults], PATCH=[*faults])
    world.agenticplace.faults["POST"] = [*faults]
    world.bankon.faults["/v1/subname"] = [*faults]


def assert_published_once(world, capsys):
    assert not any(queue for server in world.servers for queue in server.faults.values())
    assert world.hub.commits == ["Release 1 of tiny"]
    pinned = world.lighthouse.kubo.ipfs("pin", "ls", "--type=recursive", "--quiet").split()
    assert [cid for cid in pinned if cid.startswith("bafy")] == [
        world.ledger["lighthouse"]["where"]
    ]
    assert len(world.mindx.records) == len(world.agenticplace.records) == 1
    assert world.mindx.fallbacks == ["the old one", REPO]
    assert world.bankon.claims == ["tiny.bankon.eth"]
    assert [sent["status"] for sent in world.ledger.values()] == ["published"] * 6
    assert world.ledger["mindx_fallback"]["answer"]["previous"] == "the old one"
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0


@pytest.mark.publishing
@pytest.mark.parametrize(
    "faults",
    [
        ["429", "503"],
        ["500", "500 after"],
        ["stall", "stall after"],
        ["cut", "cut after"],
        ["504 after"],
    ],
    ids=", ".join,
)
def test_one_run_gets_through(released, world, kubo, capsys, faults):
    waits_it_out = faults[0] in ("stall", "cut", "500")
    timeout = {} if waits_it_out else {"publish.timeout_seconds": 60}
    world.recipe(IMPATIENT | timeout | {"publish.retry_seconds": [0] * 6})
    at_each_destination(world, faults)
    outcome = world.send()
    assert outcome.ok, outcome.error
    assert waits_it_out or world.lighthouse.uploads == 1, "the gateway had it already"
    assert_published_once(world, capsys)


@pytest.mark.publishing
def test_a_kill_at_each_destination_is_made_good_by_the_next_run(released, world, kubo, capsys):
    world.recipe(IMPATIENT)
    at_each_destination(world, ["kill", "kill after"])
    endings, command = [], [*XTRAIN, "run", "tiny", "--send"]
    while not endings or endings[-1] == -signal.SIGKILL:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            for server in world.servers:
                server.kill = process.kill
        endings.append(process.returncode)
    assert endings == [-signal.SIGKILL] * 12 + [0]
    assert_published_once(world, capsys)


@pytest.mark.publishing
def test_every_request_of_an_upload_to_the_hub_may_fail(released, world):
    others = ["lighthouse", "mindx", "agenticplace", "bankon"]
    world.recipe({"publish.retry_seconds": [0] * 20}, without=others)
    for route in ("/create", "GET /api/models", "/validate-yaml", "/preupload", "/batch"):
        world.hub.faults[route] = ["429", "500"]
    world.hub.faults["PUT"] = ["500", "cut"]
    assert world.send().ok
    assert not any(world.hub.faults.values())
    assert world.hub.commits == ["Release 1 of tiny"]


@pytest.mark.parametrize(("fault", "word"), [("500 after", "--arrived"), ("cut", "--lost")])
def test_where_nobody_can_say_an_operator_must(released, world, capsys, fault, word):
    world.recipe(without=["lighthouse", "mindx", "bankon"])
    world.agenticplace.can_be_asked, world.agenticplace.faults["POST"] = False, [fault]
    for _ in range(2):
        assert "xtrain confirm tiny agenticplace --arrived, or --lost" in world.send().error
    assert world.agenticplace.requests.count("POST /v1/listings") == 1
    assert xtrain_json(capsys, "confirm", "tiny", "agenticplace", word)[0] == 0
    assert world.send().ok
    assert len(world.agenticplace.records) == 1
    assert xtrain_json(capsys, "confirm", "tiny", "agenticplace", word)[0] == 2


@pytest.mark.publishing
def test_a_long_retry_after_is_left_to_a_later_run_which_honours_it_too(released, world):
    world.recipe(without=["lighthouse", "mindx", "bankon"])
    world.agenticplace.answer = lambda _: (429, {}, {"Retry-After": 3600})
    assert "agenticplace: HTTP 429" in world.send().error
    assert "it asked for no request before" in world.send().error
    assert world.agenticplace.requests == ["POST /v1/listings"]
