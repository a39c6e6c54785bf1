"""An adapter, as PEFT and other tools save it, as the model that training starts from."""

import json
import shutil
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.model_names import adapter_base
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.load import load_model

COMMIT, IDS = "c" * 40, torch.tensor([[5, 6, 7]])


def save_adapter(model, folder, base):
    """Returns its logits."""
    config = LoraConfig(
        target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False
    )
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    tuned.base_model.model.model.norm.modules_to_save["default"].weight.data *= 2
    tuned.peft_config["default"].base_model_name_or_path = base
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned(IDS).logits


def base_model(bench, name):
    return bench.invocation({"model.name": str(name)}).base_model()


def test_a_relative_base_is_found_from_above_and_a_copied_config_is_no_model(bench, tmp_path):
    shutil.copytree(bench.model, tmp_path / "project" / "models" / "base")
    folder = tmp_path / "project" / "outputs" / "tuned"
    expected = save_adapter(bench.model, folder, "./models/base")
    shutil.copy(bench.model / "config.json", folder)  # As Axolotl does.
    model = load_model(base_model(bench, folder), torch.float32)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_the_release_holds_both_adapters_and_the_bases_tokenizer(bench, tmp_path):
    save_adapter(bench.model, tmp_path / "tuned", str(bench.model))
    changes = {"model.name": str(tmp_path / "tuned"), "train.schedule.epochs": 1}
    trained = bench.build("checkpoint", changes)["checkpoint"].path / "adapter"
    expected = AutoModelForCausalLM.from_pretrained(bench.model)
    for adapter in (tmp_path / "tuned", trained):
        expected = PeftModel.from_pretrained(expected, adapter).merge_and_unload()
    bench.build("published_listing", changes)
    served = tmp_path / "home" / "releases" / "tiny" / "live" / "model"
    logits = AutoModelForCausalLM.from_pretrained(served, dtype=torch.float32)(IDS).logits
    torch.testing.assert_close(logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(served).eos_token == "<|im_end|>"


@pytest.mark.parametrize(
    ("base", "message"), [("/gone/base", "/gone/base, which cannot be found"), (None, "names no")]
)
def test_a_base_that_is_missing_is_named_with_where_to_write_it(bench, tmp_path, base, message):
    (folder := tmp_path / "tuned").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with pytest.raises(UsageError, match=f"{message}.* base_model_name_or_path"):
        base_model(bench, folder)


def test_a_path_in_another_machines_cache_gives_the_hubs_name_and_commit(tmp_path):
    config = {"base_model_name_or_path": f"/gone/hub/models--org--base/snapshots/{COMMIT}"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert adapter_base(tmp_path, "model.name") == ("hf://org/base", COMMIT)


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """A folder that a Hub on loopback serves, with a folder for each repository of `org`."""
    root = tmp_path / "repositories"

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            if parts[1:3] == ["api", "models"]:
                files = sorted((root / parts[4]).iterdir())
                listed = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"}
                    for f in files
                ]
                about = {
                    "id": parts[4],
                    "sha": COMMIT,
                    "siblings": [{"rfilename": f.name} for f in files],
                }
                self.answer(200, json.dumps(listed if "tree" in parts else about).encode())
            elif (file := root / parts[2] / parts[-1]).exists():
                self.answer(200, file.read_bytes(), ETag=sha256(file.read_bytes()).hexdigest())
            else:
                self.answer(404, b"", **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET  # noqa: N815

        def answer(self, status, body, **headers):
            self.send_response(status)
            headers |= {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = f"{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield root
        server.shutdown()


def test_an_adapter_on_the_hub_stands_on_its_base_there(bench, repositories):
    shutil.copytree(bench.model, repositories / "base")
    expected = save_adapter(bench.model, repositories / "tuned", "org/base")
    weights = base_model(bench, "org/tuned")
    assert (weights.commit, weights.base.name) == (COMMIT, "org/base")
    logits = load_model(weights, torch.float32)(IDS).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_small_files_come_without_bars_and_the_hub_is_asked_once(bench, repositories, capfd):
    shutil.copytree(bench.model, repositories / "base")
    weights = base_model(bench, "org/base")
    folder = local_folder(weights, with_tensors=False)
    shutil.rmtree(repositories)
    assert local_folder(weights, with_tensors=False) == folder
    assert ((folder / "tokenizer.json").is_file(), capfd.readouterr().err) == (True, "")


def test_an_adapter_on_the_hub_cannot_name_a_folder_here(bench, repositories):
    save_adapter(bench.model, repositories / "tuned", str(bench.model))
    with pytest.raises(UsageError, match=r"cannot be found. Download the adapter"):
        base_model(bench, "org/tuned")


def test_a_repository_of_gguf_files_is_refused(bench, repositories):
    (repositories / "base-GGUF").mkdir(parents=True)
    with pytest.raises(UsageError, match="GGUF is a format for serving"):
        base_model(bench, "org/base-GGUF")
