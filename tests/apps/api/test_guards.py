"""What a request may not do. Every file and server here is the test's own."""

import base64
import gzip
import json
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.apps.api.bodies import classic_sft, rows_dataset, uri_dataset, v1_sft
from tests.apps.api.rig import CLASSIC_SFT, SFT, V1
from tests.waiting import wait_for
from xtrain_dagster.apps.api.guards import allowed_host
from xtrain_dagster.recipe.fields import flatten

ROW = b'{"prompt": "a", "completion": "b"}\n'


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, rest = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "gone": 404}.get(route, 200))
        self.send_header("Location", rest if route == "to" else "/loop")
        if route == "declared":
            self.send_header("Content-Length", str(len(ROW) * 100))
        self.end_headers()
        with suppress(ConnectionError):
            while route == "endless":
                self.wfile.write(b"\n")
                time.sleep(0.01)
        if route == "endless":
            return self.server.asked.append("hung up")
        if route == "packed":
            return self.wfile.write(gzip.compress(ROW * 100))
        return self.wfile.write(ROW * (100 if route in ("declared", "undeclared") else 1))

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    """Two servers on loopback, told apart by their ports."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for server in servers:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def with_data(api, url):
    return classic_sft(api.root, {"dataset.content_url": url})


def rows_at(api, url):
    name = f"n{len(api.get('/v1/datasets')['data'])}"
    api.post("/v1/datasets", uri_dataset(name, url))
    return api.client.get(f"/v1/datasetio/iterrows/{name}").json()


def test_with_a_token_only_the_health_routes_answer_without_it(api):
    api.restart(token="s3cret")
    right = {"authorization": "Bearer s3cret"}
    routes = api.client.get("/openapi.json", headers=right).json()["paths"]
    assert len(routes) > 20
    for path, methods in {**routes, "/openapi.json": ["get"]}.items():
        for method in methods:
            for given in ({}, {"authorization": "Bearer s3cre"}, {"authorization": "Basic s3cret"}):
                status = api.client.request(method, path, headers=given).status_code
                assert status == (200 if path.endswith("/health") else 401), (method, path)
    assert api.client.post(SFT, json=v1_sft(), headers=right).status_code == 200


@pytest.mark.parametrize("header", [{"origin": "http://page.test"}, {"host": "page.test:8321"}])
def test_without_a_token_a_web_page_cannot_use_the_server(api, header):
    assert api.client.post(SFT, json=v1_sft(), headers=header).status_code == 403
    assert api.names() == []


def test_files_outside_the_roots_are_refused_however_they_are_spelt(api):
    beside = api.root.with_name("root-beside")
    beside.mkdir()
    for path in (beside / "rows.jsonl", api.root / ".env"):
        path.write_bytes(ROW)
    (api.root / "link.jsonl").symlink_to(beside / "rows.jsonl")
    (api.root / "door").symlink_to(beside)
    root = api.root.as_uri()
    for url in (
        (beside / "rows.jsonl").as_uri(),
        (beside / "absent.jsonl").as_uri(),
        f"{root}/../root-beside/rows.jsonl",
        f"{root}/%2e%2e/root-beside/rows.jsonl",
        f"{root}/link.jsonl",
        f"{root}/door/rows.jsonl",
        f"{root}/.env",
    ):
        assert "--allow-root" in api.refusal(CLASSIC_SFT, with_data(api, url)), url
        assert "--allow-root" in api.refusal("/v1/datasets", uri_dataset("x", url)), url
    assert "leads out" in api.refusal(CLASSIC_SFT, with_data(api, root))
    os.mkfifo(api.root / "pipe")
    for url in (f"{root}/pipe", f"{root}/*.jsonl"):
        assert "no file or folder" in api.refusal(CLASSIC_SFT, with_data(api, url))
    assert "expected a URL" in api.refusal(CLASSIC_SFT, with_data(api, "s3://bucket/rows.jsonl"))
    assert api.names() == []


def test_no_file_is_allowed_by_default_and_xtrains_own_state_never_is(api):
    api.post("/v1/datasets", uri_dataset("file", (api.root / "train.jsonl").as_uri()))
    api.restart(roots=[])
    assert "--allow-root" in api.refusal(CLASSIC_SFT, classic_sft(api.root))
    assert api.client.get("/v1/datasetio/iterrows/file").status_code == 400
    api.restart(roots=[api.home.root.parent])
    stored = next(api.home.root.glob("datasets/*/rows.jsonl"))
    assert "--allow-root" in api.refusal(CLASSIC_SFT, with_data(api, stored.as_uri()))
    assert "leads out" in api.refusal(CLASSIC_SFT, with_data(api, api.home.root.parent.as_uri()))


def test_a_model_lies_under_a_root_and_so_does_all_that_it_leads_to(api, tmp_path):
    def folder(path, name="config.json", **content):
        path.mkdir(parents=True)
        (path / name).write_text(json.dumps(content))
        return path

    outside = folder(tmp_path / "outside")
    (folder(api.root / "linked") / "model.safetensors").symlink_to(outside / "config.json")
    folder(api.root / "bad", "adapter_config.json", base_model_name_or_path=str(outside))
    folder(api.root / "good", "adapter_config.json", base_model_name_or_path=str(api.root / "tiny"))
    # The working directory is tmp_path, where a recipe would find `outside`.
    for name in (str(outside), outside.as_uri(), "../outside", "outside", "linked", "bad"):
        assert api.refusal(SFT, v1_sft({"model": name})).startswith("model: "), name
    assert api.refusal(SFT, v1_sft({"model": "release:demo"})).startswith("model: ")
    assert "--allow-root" in api.refusal(SFT, v1_sft({"checkpoint_dir": str(outside)}))
    api.post(SFT, v1_sft({"model": "good"}))


def test_a_hub_model_needs_its_host_allowed_or_a_download_that_is_there_already(api, tmp_path):
    body = v1_sft({"model": "org/small"})
    assert "--allow-host 127.0.0.9" in api.refusal(SFT, body)
    repository = tmp_path / "hub-cache" / "models--org--small"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).touch()
    api.post(SFT, body)
    assert api.recipe().model.name == str(snapshot)
    api.restart(hosts=[allowed_host("127.0.0.9")])
    api.post(SFT, body | {"job_uuid": "j2"})
    assert api.recipe("j2").model.name == "hf://org/small"


def test_no_host_is_contacted_unless_it_is_allowed(api, hosts):
    allowed, other = hosts
    assert "--allow-host" in api.refusal(CLASSIC_SFT, with_data(api, f"{allowed.url}/rows"))
    api.restart(hosts=[allowed_host(allowed.host)])
    for url in (
        f"{other.url}/rows",
        f"http://{allowed.host}@{other.host}/",
        f"{other.url}#{allowed.host}",
    ):
        api.refusal(CLASSIC_SFT, with_data(api, url))
        api.refusal("/v1/datasets", uri_dataset("x", url))
        api.refusal(SFT, v1_sft({"logger_config.exporters": [{"kind": "otlp", "endpoint": url}]}))
    assert allowed.asked == other.asked == []
    assert rows_at(api, f"{allowed.url}/to?/rows")["data"] == [json.loads(ROW)]


def test_a_redirect_is_held_to_the_same_hosts(api, works, hosts):
    allowed, other = hosts
    api.restart(hosts=[allowed_host(allowed.host)])
    works.restart()
    api.post(CLASSIC_SFT, with_data(api, f"{allowed.url}/to?{other.url}/rows"))
    assert "after a redirect" in works.finish(expected="failed")["error"]
    to_a_file = rows_at(api, f"{allowed.url}/to?{(api.root / 'train.jsonl').as_uri()}")
    assert "after a redirect" in to_a_file["error"]["detail"]
    assert "more than 5 times" in rows_at(api, f"{allowed.url}/loop")["error"]["detail"]
    assert (other.asked, works.runs()) == ([], [])


def test_cancelling_a_job_ends_its_download(api, works, hosts):
    api.restart(hosts=[allowed_host(hosts[0].host)])
    works.restart()
    api.post(CLASSIC_SFT, with_data(api, f"{hosts[0].url}/endless"))
    works.dispatcher.turn()
    wait_for(lambda: hosts[0].asked)
    api.cancel()
    works.finish(expected="cancelled")
    wait_for(lambda: "hung up" in hosts[0].asked)


def test_a_download_has_a_limit_and_its_errors_keep_a_signature_secret(api, hosts):
    api.restart(hosts=[allowed_host("127.0.0.1")], max_download_bytes=len(ROW) * 99)
    for route in ("declared", "undeclared", "packed"):
        assert "at most" in rows_at(api, f"{hosts[0].url}/{route}")["error"]["detail"]
    packed = "data:;base64," + base64.b64encode(gzip.compress(ROW * 100)).decode()
    assert "unpacked" in api.refusal(CLASSIC_SFT, with_data(api, packed))
    detail = rows_at(api, f"{hosts[0].url}/gone?signature=s3cret")["error"]["detail"]
    assert "404" in detail
    assert "s3cret" not in detail
    assert {path.name for path in api.home.root.glob("datasets/*/*")} == {
        "dataset.json",
        "rows.jsonl",
    }


def test_a_request_sets_no_code_environment_or_output_path(api, tmp_path):
    wishes = {
        "trust_remote_code": True,
        "env": {"A": "b"},
        "transform": "mine:function",
        "output_dir": str(tmp_path / "out"),
        "teacher": {"url": "http://127.0.0.1:9/v1", "model": "a", "api_key_env": "HF_TOKEN"},
        "judge": {"url": "http://127.0.0.1:9/v1", "model": "a"},
        "generate": "answers",
    }
    api.post(SFT, v1_sft({"job_uuid": "plain"}))
    places = ["", "training_config.", "training_config.data_config.", "algorithm_config."]
    places += ["logger_config.", "hyperparam_search_config."]
    extras = {place + name: value for place in places for name, value in wishes.items()}
    api.post(SFT, v1_sft(extras))
    plain, wished = (
        json.dumps(flatten(api.recipe(name))).replace(api.folder(name).name, "")
        for name in ("plain", "j1")
    )
    assert wished == plain
    assert set(api.status()["ignored"]) == set(extras)
    for name, value in {
        "model.trust_remote_code": True,
        "train.env": {"A": "b"},
        "train.env.A": "b",
        "train.backend": "axolotl",
        "data.transform": "mine:function",
        "train.method": {"kind": "grpo", "rewards": ["mine:function"]},
        "train.method.kind": "grpo",
        "train.method.rewards": ["mine:function"],
        "autotune.plan_path": "out",
        "teacher.url": "http://127.0.0.1:9/v1",
        "eval.judge.api_key_env": "HF_TOKEN",
    }.items():
        search = {"job_uuid": "search", "hyperparam_search_config": {"space": {name: [value]}}}
        assert name in api.refusal(SFT, v1_sft() | search)
    for kind, name in (("tensorboard", "log_dir"), ("wandb", "dir"), ("mlflow", "tracking_uri")):
        exporter = {"job_uuid": "log", "logger_config.exporters": [{"kind": kind, name: "out"}]}
        assert "cannot choose where" in api.refusal(SFT, v1_sft(exporter))


def test_a_collector_of_the_callers_gets_none_of_the_servers_credentials(api, hosts, monkeypatch):
    api.restart(hosts=[allowed_host(hosts[0].host)])
    body = v1_sft({"logger_config.exporters": {"kind": "otlp", "endpoint": hosts[0].url}})
    api.post(SFT, body)
    assert api.recipe().telemetry.exporters[0].endpoint == hosts[0].url
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=s3cret")
    assert "credentials" in api.refusal(SFT, body | {"job_uuid": "j2"})


def test_a_body_has_a_limit_whether_or_not_it_declares_its_size(api):
    api.restart(max_body_bytes=2000)
    body = json.dumps(rows_dataset("big", [{"text": "a" * 2000}])).encode()
    for content in (body, iter([body[:1000], body[1000:]])):
        assert api.client.post("/v1/datasets", content=content).status_code == 413
    for content in (b"[" * 1000, b'{"job_uuid": "\\ud800"}', b'{"a": NaN}', b"\xff\xfe\x00"):
        assert "not JSON" in api.client.post(SFT, content=content).json()["error"]["detail"]


def test_the_queue_has_a_limit_that_a_retry_passes_and_an_ended_job_frees(api):
    api.restart(max_queue=2)
    for name in ("a", "b", "a"):
        api.post(SFT, v1_sft({"job_uuid": name}))
    assert "queue is full" in api.refusal(SFT, v1_sft(), 429)
    api.end("a")
    api.post(SFT, v1_sft())
    assert api.names() == ["a", "b", "j1"]


def test_a_callers_names_are_never_paths(api, tmp_path):
    names = [
        "../../escape",
        str(tmp_path / "escape"),
        "..",
        "a/b",
        "open",
        "ü <b>&$(x)",
        "J1",
        "j1",
    ]
    for name in names:
        api.post("/v1/datasets", rows_dataset(name, [{"text": name}]))
        api.post(SFT, v1_sft({"job_uuid": name}))
        api.end(name)
    assert api.names() == [api.status(name)["job_uuid"] for name in names] == names
    assert not list(tmp_path.rglob("*escape*"))
    (api.folder().artifacts).mkdir()
    (api.folder().artifacts / "link").symlink_to(api.root / "train.jsonl")
    for name in ("../job.json", str(api.root / "train.jsonl"), "link"):
        query = {"job_uuid": "j1", "name": name}
        assert api.client.get(f"{V1}/job/artifacts/file", params=query).status_code == 400
