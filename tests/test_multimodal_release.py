"""A multimodal checkpoint, from rows of text to a release that is complete."""

import re

import pytest
from transformers import AutoConfig

from tests.apps.serving.serving import serving
from tests.bench import CPU, Bench
from tests.families.build import build_family
from tests.models.multimodal import MULTIMODAL, TOWER, changed_tensors
from tests.product import built, run_here, xtrain_json
from xtrain_dagster.apps.serving.chat import open_chat
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.released import open_release

FULL = {"train.method.kind": "full", "train.optimizer.weight_decay": 0.1}
QLORA = {"train.method.kind": "qlora"}
FP8 = {"quantize.enabled": True}
HELLO = [{"role": "user", "content": "Hello"}]


def released(folder, name, changes):
    bench = Bench(folder, build_family(folder / "base", MULTIMODAL[name]))
    quick = {"train.schedule.epochs": 1, "data.seq_len": 2048}
    assert "published_listing" in built(run_here(bench.recipe(quick | changes)))
    return (folder / "home" / "releases" / "tiny" / "live").resolve()


def chatted(release):
    shown = []
    with open_chat(open_release(release), CPU, None, print) as chat:
        chat.reply("Hello", 4, shown.append)
    return "".join(shown)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smolvlm", FULL),
        slow("mistral3", {}),
        slow("gemma3", FULL | FP8),
        slow("gemma3", QLORA),
        slow("qwen3_5", FULL),
        slow("qwen2_5_vl", FP8),
        slow("qwen3_vl", {}),
        slow("llava_next", FULL),
        slow("llama4", {}),
        slow("llama4", FULL),
        slow("gemma4", {}),
    ],
)
def test_a_release_has_the_bases_towers_and_its_processor(
    tmp_path, monkeypatch, capsys, name, changes
):
    release = released(tmp_path, name, changes)
    changed = changed_tensors(tmp_path / "base", release / "model")
    assert changed
    assert not any(map(TOWER.search, changed))
    (trained,) = (
        path for path in (release / "checkpoint").iterdir() if path.name in ("model", "adapter")
    )
    files = MULTIMODAL[name].tower.files
    wanted = {
        f"{place}/{file}" for place in ("model", f"checkpoint/{trained.name}") for file in files
    }
    assert wanted <= read_receipt(release).files.keys()
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0

    monkeypatch.chdir(release / "model")
    (sample,) = re.findall(
        r"^from transformers.*?^print.*?$", (release / "README.md").read_text(), re.M | re.S
    )
    scope = {}
    exec(sample.replace("max_new_tokens=128", "max_new_tokens=4, do_sample=False"), scope)
    assert [type(scope["model"]).__name__] == AutoConfig.from_pretrained(
        tmp_path / "base"
    ).architectures
    printed, said = capsys.readouterr().out, chatted(release)
    assert re.sub(r"</?think>", "", said).strip() == re.sub(r"</?think>", "", printed).strip()


@pytest.mark.slow
def test_a_quantized_release_is_served_though_its_processor_needs_torchvision(tmp_path):
    release = released(tmp_path, "mistral3", FP8)
    with serving(tmp_path / "log") as served:
        reply = served.client.chat.completions.create(
            model="tiny", messages=HELLO, temperature=0, max_tokens=4
        )
    said = chatted(release)
    assert reply.choices[0].message.content.strip() == said.strip() != ""


@pytest.mark.slow
def test_a_base_without_a_processor_is_served_as_text_and_the_run_says_so(tmp_path):
    bench = Bench(tmp_path, build_family(tmp_path / "base", "gemma3"))
    for path in bench.model.glob("*processor_config.json"):
        path.unlink()
    bundle = bench.build("serving_bundle", {"train.schedule.epochs": 1})["serving_bundle"]
    assert "--language-model-only" in (bundle.path / "serve.sh").read_text()
    assert "--language-model-only" in (bundle.path / "kubernetes.yaml").read_text()
    assert any("has no processor files" in notice for notice in bundle.output.notices)
