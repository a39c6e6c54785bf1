import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.hub import resolve_commit


class Hub(BaseHTTPRequestHandler):
    commit, down = "a" * 40, False

    def do_HEAD(self):
        refusals = {"/org/gone/": "RepoNotFound", "/org/gated/": "GatedRepo"}
        code = next((code for repo, code in refusals.items() if repo in self.path), None)
        self.send_response(400 if self.down else 404 if code else 200)
        self.send_header(*(("X-Error-Code", code) if code else ("X-Repo-Commit", self.commit)))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        yield
        server.shutdown()


def test_a_hub_name_follows_its_commit_and_keeps_it_through_an_outage(hub, tmp_path, monkeypatch):
    assert resolve_commit("org/model", None, "model.name", tmp_path) == "a" * 40
    monkeypatch.setattr(Hub, "commit", "b" * 40)
    assert resolve_commit("org/model", None, "model.name", tmp_path) == "b" * 40
    monkeypatch.setattr(Hub, "down", True)
    assert resolve_commit("org/model", None, "model.name", tmp_path) == "b" * 40
    with pytest.raises(UsageError, match="unknown model org/other"):
        resolve_commit("org/other", None, "model.name", tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("org/gone", "neither a folder nor a model"), ("org/gated", "is gated"), ("./a/b", "neither")],
)
def test_a_model_that_cannot_be_had_is_named_with_the_cause(hub, bench, name, cause):
    with pytest.raises(UsageError, match=f"model.name: {name} .*{cause}"):
        bench.invocation({"model.name": name}).base_model()


def test_a_folder_is_known_by_its_content_and_not_its_place(bench, tmp_path):
    copy = shutil.copytree(bench.model, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    original = bench.invocation().base_model().identity
    assert bench.invocation({"model.name": str(copy)}).base_model().identity == original
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")
    assert bench.invocation({"model.name": str(copy)}).base_model().identity != original


def test_an_adapters_folder_stands_on_its_base_and_changes_with_it(bench, tmp_path):
    def adapter(name, base):
        (tmp_path / name).mkdir()
        config = {"base_model_name_or_path": str(tmp_path / base)}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        return {"model.name": str(tmp_path / name)}

    shutil.copytree(bench.model, tmp_path / "base")
    before = bench.invocation(changes := adapter("tuned", "base")).base_model()
    assert (before.folder.name, before.base.folder.name) == ("tuned", "base")
    (tmp_path / "base" / "config.json").write_text("{}")
    assert bench.invocation(changes).base_model().identity != before.identity
    with pytest.raises(UsageError, match="no whole model"):
        bench.invocation(adapter("circle", "circle")).base_model()
