import json

import pytest
import yaml

from tests.runtime.k8s.installing import IMAGE, render
from xtrain_dagster.base.errors import UsageError


def test_a_second_rendering_follows_the_recipes_and_keeps_patches_and_secrets(bench, tmp_path):
    old = bench.recipe(name="old")
    out = render(tmp_path / "k8s")
    password = (out / "secrets/postgres.env").read_text()
    assert (out / "secrets/postgres.env").stat().st_mode & 0o077 == 0
    with (out / "kustomization.yaml").open("a") as file:
        file.write("patches: []\n")
    old.rename(old.with_name("New recipe.YML"))

    render(out, "--namespace", "team")
    generated = yaml.safe_load((out / "generated/kustomization.yaml").read_text())
    assert (generated["namespace"], generated["images"][0]["newName"]) == ("team", IMAGE)
    assert [path.name for path in out.glob("generated/recipes/*")] == ["New_recipe.yaml"]
    assert (out / "kustomization.yaml").read_text().endswith("patches: []\n")
    assert (out / "secrets/postgres.env").read_text() == password
    assert (render(tmp_path / "other") / "secrets/postgres.env").read_text() != password


def test_an_install_from_before_the_models_key_gains_one_and_keeps_its_token(tmp_path):
    secrets = render(tmp_path / "k8s") / "secrets/api.env"
    secrets.write_text("XTRAIN_API_TOKEN=kept")
    render(tmp_path / "k8s")
    token, key = secrets.read_text().splitlines()
    assert (token, key[:15], len(key)) == ("XTRAIN_API_TOKEN=kept", "XTRAIN_API_KEY=", 63)
    assert secrets.stat().st_mode & 0o077 == 0


def test_it_lists_the_files_to_copy_and_what_will_not_work_there(bench, tmp_path, capsys):
    suites = [{"name": "s", "path": "tests $(x).jsonl", "metric": "scores:exact"}]
    changes = {"data.path": "data/*.jsonl", "eval.suites": suites, "data.exclude": "../gone.txt"}
    changes |= {"hardware.name": "mi300x", "hardware.gpus": 8, "train.backend": "axolotl"}
    folder = bench.recipe(changes).parent
    for name in ("tests $(x).jsonl", "scores.py", "unused.txt"):
        (folder / name).touch()
    out = render(tmp_path / "k8s", "--overlay", "mi300x", "--json")

    said = json.loads(capsys.readouterr().out)
    names = ("data/rows.jsonl", "tests $(x).jsonl", "scores.py")
    assert said["uploads"] == [str(folder / name) for name in names]
    model, exclude, cards, backend = said["notices"]
    assert model.startswith(f"tiny: model.name is {bench.model}, which the pods will not have.")
    assert exclude.startswith("tiny: data.exclude is ../gone.txt")
    assert backend.endswith("xtrain backend install axolotl")
    assert cards.endswith("Use --overlay mi300x-8.")
    assert "'./tests $(x).jsonl'" in (out / "generated/upload.sh").read_text()


def test_offline_task_data_and_the_sources_of_a_mix_are_copied_too(bench, tmp_path, capsys):
    mix = [{"source": "local", "path": "more.jsonl", "transform": "tidy:row"}]
    folder = bench.recipe({"eval.harness.data_dir": "offline", "data.mix": mix}).parent
    (folder / "offline").mkdir()
    for name in ("more.jsonl", "tidy.py"):
        (folder / name).touch()
    render(tmp_path / "k8s", "--json")
    uploads = json.loads(capsys.readouterr().out)["uploads"]
    assert {str(folder / name) for name in ("offline", "more.jsonl", "tidy.py")} <= set(uploads)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--namespace", "My_Team"], "--namespace: 'My_Team' will not do"),
        (["--namespace", "a\n"], "--namespace"),
        (["--image", "https://example.com/xtrain"], "--image"),
        (["--image", "xtrain@sha256:abc"], "--image"),
        (["--url", "ui.test"], "--url"),
        (["--gpu-group", "993"], "the overlay cpu has no cards"),
        (["--out", "recipes"], "holds files that this xtrain did not write"),
        (["--out", "recipes/tiny.yaml"], "--out: cannot write"),
        (["missing"], "no such recipe file"),
        (["tiny", "elsewhere/tiny.yaml"], "would both be called tiny"),
        (["tiny", "elsewhere/twin.yaml"], "would both be /data/data on the cluster"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(bench, tmp_path, options, said):
    text = bench.recipe().read_text()
    (tmp_path / "elsewhere/data").mkdir(parents=True)
    for name in ("tiny", "twin"):
        (tmp_path / f"elsewhere/{name}.yaml").write_text(text)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=said):
        render(tmp_path / "k8s", *options)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_teachers_folder_is_uploaded_and_an_endpoints_needs_are_told(bench, tmp_path, capsys):
    judge = {"url": "http://localhost:8000/v1", "model": "data", "api_key_env": "JUDGE_KEY"}
    changes = {
        "model.name": "org/model",
        "data.path": "data/rows.jsonl",
        "data.generate": "answers",
        "teacher": "big",
        "eval.suites": [{"name": "a", "path": "absent.jsonl", "metric": "judge"}],
        "eval.judge": judge | {"verdicts": "marked.jsonl"},
    }
    folder = bench.recipe(changes).parent
    (folder / "big").mkdir()
    (folder / "marked.jsonl").touch()
    render(tmp_path / "k8s", "--json")
    said = json.loads(capsys.readouterr().out)
    names = {"data/rows.jsonl", "big", "marked.jsonl"}
    assert {*said["uploads"]} == {str(folder / name) for name in names}
    address, key = said["notices"]
    assert address.startswith("tiny: eval.judge.url is on this machine")
    assert "JUDGE_KEY" in key
