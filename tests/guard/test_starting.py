"""What the servers refuse before they listen."""

import asyncio
import signal
from importlib.metadata import version

import httpx2
import psutil
import pytest
import yaml

from tests import vllm_stand_in
from tests.daemon import Up, descendants, listening_ports
from tests.waiting import wait_for
from xtrain_dagster.apps.kubernetes.render import MANIFESTS
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.cli.main import main
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_KEY, API_TOKEN
from xtrain_dagster.inference.process import ServerProcess
from xtrain_dagster.launching.ui import only_one_up


@pytest.fixture
def refusal(monkeypatch, capsys):
    def listen(*_, **__):
        raise AssertionError("it went on to listen")

    def refusal(*arguments):
        assert main([*arguments]) == 2
        return " ".join(capsys.readouterr().err.split())

    monkeypatch.setattr("socket.create_server", listen)
    monkeypatch.setenv(API_TOKEN, " ")
    monkeypatch.delenv(API_KEY, raising=False)
    return refusal


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("api --host", "--behind-proxy"),
        ("up --host", "--behind-proxy"),
        ("up --api --api-behind-proxy --host", "--behind-proxy"),
        ("up --api --behind-proxy --api-host", "--api-behind-proxy"),
    ],
)
def test_beyond_loopback_the_operators_ports_need_the_token(
    refusal, monkeypatch, host, command, flag
):
    monkeypatch.setenv(API_KEY, "for the model")
    said = refusal(*command.split(), host)
    assert f"Set {API_TOKEN}" in said
    assert f"pass {flag}" in said


def test_beyond_loopback_the_model_needs_its_own_key(released, refusal, monkeypatch):
    monkeypatch.setenv(API_TOKEN, "the operator's")
    assert f"Set {API_KEY}" in refusal("serve", "tiny", "--host", "192.0.2.1")


def test_a_secret_a_proxy_or_billing_allows_any_address(monkeypatch):
    monkeypatch.delenv(API_KEY, raising=False)
    assert Guard.for_port(API_KEY, "::", behind_proxy=True) == Guard(API_KEY, None, False, True)
    paid = Guard.for_port(API_KEY, "::", behind_proxy=False, charges=True)
    assert paid == Guard(API_KEY, None, False, False)
    monkeypatch.setenv(API_KEY, "k3y\n")
    keyed = Guard.for_port(API_KEY, "::", behind_proxy=False)
    assert (keyed.secret, "k3y" in repr(keyed)) == ("k3y", False)


def test_one_value_for_both_secrets_is_refused(refusal, monkeypatch):
    monkeypatch.setenv(API_TOKEN, "same")
    monkeypatch.setenv(API_KEY, "same")
    assert "are the same" in refusal("up")


@pytest.mark.parametrize("command", ["up", "up --api"])
def test_a_second_up_is_refused_and_leaves_the_address_for_alerts(refusal, command):
    home = Home.from_environment()
    with only_one_up(home):
        home.ui_address.write_text("http://127.0.0.1:3456")
        said = refusal(*command.split(), "--port", "3457")
    assert "already running" in said
    assert "http://127.0.0.1:3456" in said
    assert home.ui_address.read_text() == "http://127.0.0.1:3456"


@pytest.mark.faults
def test_up_opens_no_other_port_keeps_its_secrets_and_outlives_its_code_server(bench, monkeypatch):
    def jobs():
        query = (
            "{ repositoriesOrError { ... on RepositoryConnection { nodes { jobs { name } } } } }"
        )
        return client.post("/graphql", json={"query": query}).text

    monkeypatch.setenv(API_TOKEN, "marked-token")
    monkeypatch.setenv(API_KEY, "marked-key")
    bench.recipe()
    api_port = free_port()
    with Up(bench.folder, "--api", f"--api-port={api_port}") as up:
        headers = {"authorization": "Bearer marked-token"}
        address = f"http://127.0.0.1:{up.port}"
        client = httpx2.Client(base_url=address, headers=headers, trust_env=False, timeout=120)
        assert "tiny_pipeline" in jobs()
        assert listening_ports(up.process.pid) == {up.port, api_port}
        assert client.get(f"http://127.0.0.1:{api_port}/v1/datasets").json() == {"data": []}
        family = descendants(up.process.pid)
        for each in family:
            assert "marked-" not in f"{each.environ()} {each.cmdline()}"
        children = psutil.Process(up.process.pid).children()
        (code,) = (c for c in children if "code-server" in c.cmdline())
        code.send_signal(signal.SIGKILL)
        wait_for(lambda: "Starting it again" in up.log.read_text())
        bench.recipe(name="later")
        wait_for(lambda: "Reloaded the recipes" in up.log.read_text(), 300)
        assert "later_pipeline" in jobs()
    assert up.process.returncode == 0
    assert "marked-" not in up.log.read_text()


@pytest.mark.faults
def test_the_clusters_ui_passes_its_probe_and_asks_for_the_token(tmp_path, monkeypatch):
    pod = next(yaml.safe_load_all((MANIFESTS / "base/webserver.yaml").read_text()))
    (container,) = pod["spec"]["template"]["spec"]["containers"]
    (tmp_path / "workspace.yaml").write_text("load_from: []")
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    for name, value in {"XTRAIN_K8S_CARD": "none", "DAGSTER_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(container["env"][0]["name"], "t0ken")
    with Up(tmp_path, *container["args"][2:], "--host=127.0.0.1") as up:
        client = httpx2.Client(base_url=f"http://127.0.0.1:{up.port}", trust_env=False, timeout=60)
        probe, query = container["livenessProbe"]["httpGet"]["path"], {"query": "{ version }"}
        assert client.get(probe, headers={"host": "pod.test:3000"}).status_code == 200
        assert client.post("/graphql", json=query).status_code == 401
        reply = client.post("/graphql", json=query, headers={"authorization": "Bearer t0ken"})
        assert reply.json() == {"data": {"version": version("dagster")}}
        assert descendants(up.process.pid) == []
    assert up.process.returncode == 0


def test_a_models_server_that_does_not_take_up_its_key_is_not_used(tmp_path, monkeypatch):
    folder = vllm_stand_in.install(tmp_path / "bin", monkeypatch)
    (folder / "no middleware").touch()
    server = ServerProcess(
        folder / "vllm", lambda port: ["vllm", "serve", "m", "--port", str(port)], tmp_path / "log"
    )

    try:
        with pytest.raises(StageError, match="answers without its key"):
            asyncio.run(server.wait_until_up("release 1"))
    finally:
        server.stop()
