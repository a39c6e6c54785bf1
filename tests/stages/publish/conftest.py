import json
import socket
from contextlib import ExitStack

import pytest

from tests.kubo import offline_kubo
from tests.product import gated_recipe, run_here
from tests.stages.publish.hub import REPO, Hub
from tests.stages.publish.services import AgenticPlace, Bankon, Lighthouse, Mindx


class World:
    """The five destinations, and the recipe `tiny` pointed at them."""

    def __init__(self, bench, servers):
        self.bench, self.servers = bench, servers
        self.hub, self.lighthouse, self.mindx, self.agenticplace, self.bankon = servers

    def recipe(self, changes=None, without=()):
        kubo = self.lighthouse.kubo
        sections = {
            "hf": {"repo": REPO, "private": False},
            "lighthouse": {
                "api_url": f"{self.lighthouse.address}/api/v0/add",
                "gateway": kubo.gateway if kubo else self.lighthouse.address,
            },
            "mindx": {"api_url": f"{self.mindx.address}/v1/agents"},
            "agenticplace": {"api_url": f"{self.agenticplace.address}/v1/listings"},
            "bankon": {"api_url": f"{self.bankon.address}/v1/subname"},
            "retry_seconds": [0, 0, 0],
        }
        publish = {name: each for name, each in sections.items() if name not in without}
        return gated_recipe(self.bench, {"publish": publish, **(changes or {})})

    def send(self, **options):
        """The stages before these two are built already."""
        options = {"send": True, "only": ["receipt", "published_listing"], **options}
        return run_here("tiny", **options)

    @property
    def release(self):
        return self.bench.folder / "home" / "releases" / "tiny" / "live"

    @property
    def ledger(self):
        return json.loads((self.release / "listing.json").read_text())["destinations"]

    def requests(self):
        """Those since the last call."""
        seen = [route for server in self.servers for route in server.requests]
        for server in self.servers:
            server.requests.clear()
        return seen


@pytest.fixture
def world(bench, monkeypatch):
    from huggingface_hub import constants

    def only_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"a test reached for {host}"
        return resolve(host, *arguments, **options)

    with ExitStack() as stack:
        kinds = (Hub, Lighthouse, Mindx, AgenticPlace, Bankon)
        world = World(bench, [stack.enter_context(kind()) for kind in kinds])
        variables = {
            "HF_ENDPOINT": world.hub.address,
            "HF_TOKEN": Hub.key,
            "HF_HOME": bench.folder / "hf",
            "HF_HUB_DISABLE_XET": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "HF_HUB_OFFLINE": 0,
            "LIGHTHOUSE_API_KEY": Lighthouse.key,
            "MINDXTRAIN_API_KEY": Mindx.key,
            "ETH_RPC_URL": world.bankon.address + Bankon.rpc_path,
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        # The library read the environment when this process imported it.
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, world.hub.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", world.hub.address)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(bench.folder / "hf" / "token"))
        for name, value in (("DISABLE_XET", True), ("DISABLE_TELEMETRY", True), ("OFFLINE", False)):
            monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        yield world
    assert [complaint for server in world.servers for complaint in server.complaints] == []


@pytest.fixture
def kubo(world, tmp_path_factory):
    with offline_kubo(tmp_path_factory.mktemp("kubo")) as world.lighthouse.kubo:
        yield world.lighthouse.kubo
