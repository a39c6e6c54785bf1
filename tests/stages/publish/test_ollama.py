"""Ollama as a destination: refusals, faults at a stand-in, and the real one."""

import json
import shutil
import subprocess
from dataclasses import replace

import httpx2
import pytest

from tests.bench import CPU
from tests.llama import GGUF_RELEASE
from tests.ollama import ollama_environment, running_ollama
from tests.product import built, gated_recipe, run_here, xtrain_json
from tests.stages.publish.ollama import Ollama
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.tokenizer import CHATML
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.due import schedule_skip, sensor_skip, waits_for_rows
from xtrain_dagster.pipeline.automation.stamp import settings_stamp, watched
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.ollama_api import OllamaApi
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.publish.stages import check_sending
from xtrain_dagster.stages.publish.survey import is_behind
from xtrain_dagster.store.store import Store

SHORTER = {"serve.max_model_len": 1024}
"""Makes a second release of the same weights, whose num_ctx tells it from the first."""
PACKAGING = ["serving_bundle", "receipt", "published_listing"]


def point_at(bench, url, changes=None):
    publish = {"ollama": {"url": url}, "retry_seconds": [0, 0]}
    return gated_recipe(bench, GGUF_RELEASE | {"publish": publish} | (changes or {}))


def send(**options):
    return run_here("tiny", **{"send": True, "only": PACKAGING, **options})


def invocation_of(path, send=False):
    home = Home.from_environment()
    return Invocation(load_recipe(path), home, Store(home.store), CPU, send=send)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantize": {"enabled": False}}, "publish.ollama needs a GGUF release"),
        ({"meta.run_name": "my model"}, "by default meta.run_name: 'my model' is no name"),
        *(
            ({"publish.ollama.model": name}, "is no name for a model in Ollama")
            for name in ("-a", "a:b:c", "a/b/c", "é", "a" * 81, "a:cloud", "a:1b-cloud", "a\n")
        ),
        (
            {"eval.suites": [{"name": "a", "path": "test.jsonl", "metric": "tool_call"}]},
            "tool calls",
        ),
        ({"model.chat_template": "{{ messages|length }}" + CHATML}, "by its place or content"),
    ],
)
def test_what_could_never_reach_ollama_is_refused_also_without_send(bench, changes, cause):
    with pytest.raises(UsageError, match=cause):
        check_sending(invocation_of(point_at(bench, "http://127.0.0.1:9", changes)))


def test_a_model_whose_template_ollama_ignores_is_refused(bench, tmp_path):
    model = shutil.copytree(bench.model, tmp_path / "gemma")
    config = json.loads((model / "config.json").read_bytes()) | {"model_type": "gemma4_text"}
    (model / "config.json").write_text(json.dumps(config))
    path = point_at(bench, "http://127.0.0.1:9", {"model.name": str(model)})
    with pytest.raises(UsageError, match="ignores the template of a gemma4_text model"):
        check_sending(invocation_of(path))


@pytest.mark.parametrize("name", ["Tiny", "acme/tiny.1:v1-q8_0"])
def test_a_sound_recipe_is_not_refused(bench, name):
    path = point_at(bench, "http://127.0.0.1:9", {"publish.ollama.model": name})
    assert check_sending(invocation_of(path, send=True)) is None


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::1]", "http://[::1]:11434"),
        ("https://localhost/ollama/", "https://localhost/ollama"),
    ],
)
def test_ollama_host_counts_unless_the_recipe_has_an_address(bench, monkeypatch, host, address):
    monkeypatch.setenv("OLLAMA_HOST", host)
    (plain,) = publishers_of(load_recipe(bench.recipe({"publish.ollama": {}})).recipe)
    assert (plain.address, plain.model) == (address, "tiny")
    (written,) = publishers_of(load_recipe(point_at(bench, "http://127.0.0.1:9")).recipe)
    assert written.address == "http://127.0.0.1:9"


@pytest.fixture
def ollama(released_gguf):
    with Ollama(Home.from_environment().releases / "tiny" / "live") as server:
        point_at(released_gguf, server.address)
        yield server
    assert server.complaints == []


def context_of(ollama):
    assert [*ollama.models] == ["tiny"]
    return ollama.models["tiny"]["parameters"]["num_ctx"]


@pytest.mark.llama
def test_a_wrong_import_never_replaces_a_good_one(ollama):
    assert send().ok
    for ollama.flaw, cause in {
        "template": "it writes '', and the gate '<|im_start|>assistant",
        "second BOS": "tokens in a prompt that has",
        "answers": "got 'no idea'",
    }.items():
        outcome = send(overrides=SHORTER)
        assert (outcome.exit_code, context_of(ollama)) == (1, 8192)
        assert "tiny was left as it was" in outcome.error
        assert cause in outcome.error


@pytest.mark.llama
def test_it_is_sent_once_through_faults_and_never_over_anothers_model(ollama, capsys):
    assert run_here("tiny", only=PACKAGING).ok
    plan = xtrain_json(capsys, "plan", "tiny", "--send")[1]["destinations"]["ollama"]
    assert (plan["status"], "as the model tiny" in plan["reason"]) == ("due", True)
    assert ollama.requests == []

    theirs = ollama.models["tiny"] = {"files": {"model.gguf": "sha256:" + "0" * 64}}
    assert "no release of tiny in this home" in send().error
    assert (ollama.models.pop("tiny"), ollama.blobs) == (theirs, set())

    ollama.faults |= {"POST /api/blobs": ["cut after"], "POST /api/create": ["", "500"]}
    assert (send().ok, context_of(ollama)) == (True, 8192)
    assert sum("POST /api/blobs" in route for route in ollama.requests) == 1
    ollama.requests.clear()
    assert (built(send()), ollama.requests) == ([], ["GET /api/tags"])


@pytest.mark.llama
def test_a_rollback_reaches_it_at_once_or_when_it_is_back(ollama, released_gguf, capsys):
    def rollback(*more):
        return xtrain_json(capsys, "rollback", "tiny", *more)

    assert send().ok
    path = point_at(released_gguf, ollama.address, SHORTER)
    assert (send().ok, context_of(ollama)) == (True, 1024)
    ollama.faults["GET"] = ["503"] * 4
    code, failed = rollback()
    assert (code, failed["release"], context_of(ollama)) == (1, 1, 1024)
    assert "run the same command with --to 1" in failed["error"]
    assert is_behind(invocation_of(path, send=True))
    assert (send().ok, context_of(ollama)) == (True, 8192), "the run itself arrives at release 2"
    assert not is_behind(invocation_of(path, send=True))

    assert (rollback("--to", 2, "--no-send")[0], context_of(ollama)) == (0, 8192)
    path.write_text("broken: [")
    assert (rollback("--to", 2)[0], context_of(ollama)) == (0, 1024)
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0


def contexts(ollama):
    return {name: model["parameters"]["num_ctx"] for name, model in ollama.models.items()}


@pytest.mark.llama
@pytest.mark.slow
def test_a_rollback_reaches_each_ollama_that_took_the_release(
    ollama, released_gguf, capsys, monkeypatch
):
    with Ollama(Home.from_environment().releases / "tiny" / "live") as shells:
        publish = {"ollama": {}, "retry_seconds": [0]}
        gated_recipe(released_gguf, GGUF_RELEASE | SHORTER | {"publish": publish})
        monkeypatch.setenv("OLLAMA_HOST", ollama.address)
        assert send().ok
        assert send(overrides={"publish.ollama.model": "prod"}).ok
        assert not send(overrides={"publish.ollama.url": "http://127.0.0.1:9"}).ok
        monkeypatch.setenv("OLLAMA_HOST", shells.address)
        code, done = xtrain_json(capsys, "rollback", "tiny")
    assert (code, len(done["destinations"]), shells.requests) == (0, 2, [])
    assert contexts(ollama) == {"tiny": 8192, "prod": 8192}


@pytest.mark.llama
def test_one_that_was_withdrawn_from_gets_nothing_and_is_not_passed_over(
    ollama, released_gguf, capsys
):
    def rollback(*more):
        ollama.requests.clear()
        code, said = xtrain_json(capsys, "rollback", "tiny", "--to", 1, *more)
        assert {*ollama.requests} <= {"GET /api/tags", "POST /api/show"}
        return code, said.get("error")

    point_at(released_gguf, ollama.address, SHORTER)
    assert send().ok
    assert (rollback("--no-send")[0], ollama.requests) == (1, [])
    point_at(released_gguf, ollama.address, {"publish.enabled": False})
    assert rollback()[0] == 1
    gated_recipe(released_gguf, GGUF_RELEASE)
    for code, error in (rollback(), rollback("--send")):
        assert (code, "has release 2" in error, "ollama rm tiny" in error) == (1, True, True)
    point_at(released_gguf, ollama.address)
    ollama.models.clear()
    assert (rollback()[0], ollama.models) == (0, {})
    assert (rollback()[0], ollama.requests) == (0, [])


@pytest.mark.llama
def test_a_run_that_fails_still_mends_a_rollback_that_was_missed(ollama, released_gguf, capsys):
    path = point_at(released_gguf, ollama.address, SHORTER)
    assert send().ok
    ollama.faults["GET"] = ["503"] * 3
    assert xtrain_json(capsys, "rollback", "tiny")[0] == 1
    invocation = invocation_of(path, send=True)
    now, last = watched(invocation), Attempts(invocation.home, "tiny").last(whole=False)
    last = last.model_copy(update={"watched": now, "settings": settings_stamp(invocation)})
    refused = last.model_copy(update={"ending": "refused", "live": 1})
    assert (sensor_skip(invocation, last, now), schedule_skip(invocation, refused)) == (None, None)
    assert "refused" in sensor_skip(invocation, refused, now)
    patient = load_recipe(path, {"automation.min_new_rows": 50})
    assert not waits_for_rows(replace(invocation, file=patient), last, now)

    assert not send(overrides={"meta.seed": 7}).ok, "there is no such checkpoint"
    assert context_of(ollama) == 8192
    assert "refused" in schedule_skip(invocation, refused)


@pytest.mark.llama
@pytest.mark.slow
def test_a_rollback_to_a_release_that_is_not_gguf_says_what_ollama_keeps(
    ollama, released_gguf, capsys
):
    assert send().ok
    plain = {"quantize.enabled": False, "publish.enabled": False}
    assert run_here("tiny", overrides=plain).ok
    assert xtrain_json(capsys, "rollback", "tiny")[0] == 0
    code, failed = xtrain_json(capsys, "rollback", "tiny", "--to", 2)
    assert (code, failed["release"], context_of(ollama)) == (1, 2, 8192)
    assert "release 2 has no GGUF file" in failed["error"]
    assert "ollama rm tiny" in failed["error"]


@pytest.mark.llama
def test_the_real_ollama_follows_the_live_release_and_keeps_nothing_else(released_gguf, capsys):
    folder = released_gguf.folder / "ollama"
    folder.mkdir()
    with running_ollama(folder) as url:
        api = OllamaApi(url, 60)

        def holds():
            (only,) = httpx2.get(f"{url}/api/tags", trust_env=False).json()["models"]
            (manifest,) = (folder / "models/manifests").glob("*/*/tiny/latest")
            blobs = [*(folder / "models/blobs").iterdir()]
            assert len(blobs) == len(json.loads(manifest.read_bytes())["layers"]) + 1
            return only["digest"]

        point_at(released_gguf, url)
        assert built(send())[-1] == "published_listing"
        first = holds()
        assert built(send(overrides=SHORTER)) == PACKAGING
        assert holds() != first
        assert (xtrain_json(capsys, "rollback", "tiny")[0], holds()) == (0, first)
        api.discard("tiny")
        assert (built(send()), holds()) == (["published_listing"], first)

        outgoing, copy = (
            Outgoing.of(Registry.of(Home.from_environment(), "tiny"), 1),
            folder / "copy",
        )
        for name, path in outgoing.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy / name)
        assert xtrain_json(capsys, "verify", copy)[0] == 0
        for place, file in ((outgoing.folder, "bundle/Modelfile"), (copy, "Modelfile")):
            api.discard("tiny")
            command, environment = (
                ["ollama", "create", "tiny", "-f", file],
                ollama_environment(folder, url),
            )
            subprocess.run(command, cwd=place, env=environment, check=True, capture_output=True)
            assert holds() == first
