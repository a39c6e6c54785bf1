"""A GGUF release on llama-server: by its bundle, and by `xtrain serve`."""

import asyncio
import os
from contextlib import suppress

import httpx2
import pytest
import yaml

from tests.apps.serving.serving import serving
from tests.bench import CPU
from tests.llama import GGUF_RELEASE
from tests.product import TEST, built, gated_recipe, run_here
from tests.waiting import wait_for
from xtrain_dagster.apps.serving.model_server import start_server
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess
from xtrain_dagster.inference.llama_command import room_for
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.bundle.kubernetes import llama_manifest
from xtrain_dagster.stages.evaluate.pins import pin_scoring

QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": TEST[0]["prompt"]}]}


def first_release(bench):
    return Registry.of(Home(bench.folder / "home"), "tiny").folder(1)


@pytest.fixture
def no_llama(released, monkeypatch, tmp_path):
    """The live release is GGUF, and llama.cpp has gone."""
    (first_release(released) / "model" / "model.gguf").touch()
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", str(tmp_path / "gone"))
    return released


def test_serving_without_llama_cpp_says_how_to_get_it(no_llama, tmp_path):
    release = open_release(first_release(no_llama))

    with pytest.raises(UsageError, match=r"Serving release 1, a GGUF file, needs .* install llama"):
        start_server(release, CPU, tmp_path, share_cards=False)


def test_a_recipe_that_has_left_gguf_still_needs_llama_cpp_for_its_live_release(no_llama):
    with pytest.raises(UsageError, match="Comparing with release 1, a GGUF file, needs llama"):
        pin_scoring(no_llama.invocation())


@pytest.mark.parametrize(
    ("kind", "tag", "resources"),
    [("cpu", "server", {}), ("rocm", "server-rocm", {"limits": {"amd.com/gpu": 1}})],
)
def test_the_deployment_is_for_the_device_and_asks_for_the_key(released, kind, tag, resources):
    folder = first_release(released)
    bundle = open_release(folder).bundle.model_copy(update={"served_name": "$(HOME)"})

    deployment, _ = yaml.safe_load_all(llama_manifest(bundle, folder / "model", "tiny", kind))

    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"ghcr.io/ggml-org/llama.cpp:{tag}"
    assert container["resources"] == resources
    assert container["args"][:2] == ["--model", "/releases/live/model/model.gguf"]
    assert "$$(HOME)" in container["args"]
    source = {"secretKeyRef": {"name": "xtrain-api", "key": "XTRAIN_API_KEY"}}
    assert container["env"] == [{"name": "LLAMA_API_KEY", "valueFrom": source}]


@pytest.mark.llama
def test_the_bundles_script_decodes_greedily_and_cuts_no_prompt(released_gguf):
    folder, port = first_release(released_gguf), free_port()
    length = open_release(folder).bundle.serve.max_model_len
    path = f"{require_llama_cpp('This test').server.parent}:{os.environ['PATH']}"
    command = [str(folder / "bundle" / "serve.sh"), "--port", str(port), "--threads", "1"]

    def is_up():
        with suppress(httpx2.TransportError):
            return client.get("/health").is_success

    def complete(tokens):
        return client.post("/v1/completions", json={"prompt": [5] * tokens, "max_tokens": 1})

    with (
        WatchedProcess(command, {"PATH": path}),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        wait_for(is_up)
        properties = client.get("/props").json()
        defaults = properties["default_generation_settings"]
        assert (properties["total_slots"], defaults["n_ctx"]) == (8, length)
        settings = [defaults["params"][name] for name in ("temperature", "top_k", "top_p", "min_p")]
        assert settings == [0, 0, 1, 0]
        reply = client.post("/v1/chat/completions", json=QUESTION).json()
        assert reply["choices"][0]["message"]["content"] == TEST[0]["completion"]
        assert (complete(length // 4).status_code, complete(length).status_code) == (200, 400)
        assert not client.get("/slots").is_success
        assert not client.get("/").is_success


@pytest.mark.llama
def test_slots_that_do_not_fit_are_left_out_with_a_notice(released_gguf, tmp_path):
    release = open_release(first_release(released_gguf))
    token_bytes = room_for(release.weights.folder, CPU, "it").token_bytes
    slot = release.bundle.serve.max_model_len * token_bytes

    def start(slots_of_memory):
        device = CPU.model_copy(update={"memory_bytes": int(slots_of_memory * slot)})
        return start_server(release, device, tmp_path, share_cards=False)

    server = start(6)
    asyncio.run(server.stop())

    assert server.notices[0].startswith("It works on 2 of serve.slots' 8 requests at once")
    with pytest.raises(UsageError, match=r"serve\.max_model_len: beside release 1"):
        start(1)


@pytest.mark.llama
@pytest.mark.slow
def test_following_goes_from_llama_cpp_to_another_backend_and_back(released_gguf, tmp_path):
    def answer():
        reply = served.client.chat.completions.with_raw_response.create(**QUESTION)
        return int(reply.headers["X-Xtrain-Release"]), reply.parse().choices[0].message.content

    with serving(tmp_path / "log", "--follow") as served:
        served.says("Starting release 1 on llama.cpp.")
        assert answer() == (1, TEST[0]["completion"])
        built(run_here(gated_recipe(released_gguf, {"data.labels": "auto"})))
        served.says("Moved from release 1 to release 2.")
        assert answer() == (2, TEST[0]["completion"])
        built(run_here(gated_recipe(released_gguf, GGUF_RELEASE | {"serve.slots": 2})))
        served.says("Moved from release 2 to release 3.")
        assert answer() == (3, TEST[0]["completion"])
