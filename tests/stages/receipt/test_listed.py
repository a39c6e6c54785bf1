"""The allow-list, and what a rerun needs of it."""

import json
import tarfile

import pytest

from tests.paths import HOMES
from xtrain_dagster.assets import assembly
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.fields import is_under
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.train import MI_SERIES_ENV
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.resources.launcher import InProcessLauncher
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.receipt.contents import StoredFile, write_public_configs
from xtrain_dagster.stages.receipt.listed import declared
from xtrain_dagster.stages.receipt.listed_recipe import listed_recipe, listed_settings
from xtrain_dagster.stages.receipt.listed_stages import stage_record
from xtrain_dagster.stages.receipt.locations import public_location
from xtrain_dagster.stages.receipt.restore import restored_recipe
from xtrain_dagster.store.entry import Entry, Manifest, Metrics, Unlisted

SCHEMA = Recipe.model_json_schema()
REACHING = ("url", "api_key_env", "extra_body", "concurrency")
LEFT_OUT = (
    "automation",
    "autotune.plan_path",
    "predict",
    "publish",
    "receipt.output",
    "serve.capture",
    "serve.capture_days",
    "serve.image",
    "telemetry",
    *(
        f"{asked}.{name}"
        for asked in ("teacher", "eval.judge")
        for name in (*REACHING, "price", "max_cost", "max_requests")
    ),
)
PUBLISHED_AS_WRITTEN = {
    *("meta.project", "meta.run_name", "meta.license", "meta.description"),
    *("model.chat_template", "model.chat_template_kwargs"),
    *("data.system_prompt", "data.columns", "data.id_column", "data.labels"),
    *("data.mix.system_prompt", "data.mix.columns", "data.mix.id_column"),
    *("eval.suites.name", "eval.suites.slices", "eval.suites.rubric"),
    "train.method.rewards.pattern",
}


def fields_of(node, name=""):
    """Each field's dotted name. Lists and unions are looked through."""
    node = SCHEMA["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    inner = [*node.get("anyOf", ()), *node.get("oneOf", ()), *filter(None, [node.get("items")])]
    found = {field for each in inner for field in fields_of(each, name)}
    for part, field in node.get("properties", {}).items():
        found |= fields_of(field, f"{name}.{part}".lstrip("."))
    return found - {name} or {name}


def test_each_field_of_the_schema_is_listed_or_known_to_change_no_weights():
    fields = fields_of(SCHEMA)
    assert {"train.method.adapter.r", "data.mix.weight", "telemetry.exporters.kind"} <= fields
    examples = dict.fromkeys(fields, "x") | {"train.env": {}}
    unlisted = fields - set(listed_settings(examples))
    assert [field for field in unlisted if not is_under(field, LEFT_OUT)] == []


@pytest.mark.parametrize(
    "secret",
    [
        "https://127.0.0.1/rows.jsonl?anything=MARKED",
        "https://127.0.0.1/rows.jsonl#MARKED",
        "https://me:MARKED@127.0.0.1/rows.jsonl",
        "zip://rows.jsonl::https://127.0.0.1/a.zip?MARKED",
        "/home/MARKED/rows.jsonl",
        "~/MARKED/rows.jsonl",
        "file:///MARKED/rows.jsonl",
    ],
)
def test_only_what_is_written_to_be_published_can_carry_an_address_or_a_path(secret):
    everywhere = dict.fromkeys(fields_of(SCHEMA), secret)
    everywhere["train.env"] = {"SLACK_WEBHOOK": secret, "OMP_NUM_THREADS": secret}
    kept = listed_settings(everywhere)
    assert {name for name, value in kept.items() if "MARKED" in str(value)} == PUBLISHED_AS_WRITTEN


@pytest.mark.parametrize(
    ("location", "public"),
    [
        ("../data/*.csv", "../data/*.csv"),
        ("s3://bucket/folder", "s3://bucket/folder"),
        ("hf://acme/base", "hf://acme/base"),
        ("release:tiny@2", "release:tiny@2"),
        ("/srv/models/base/", "<hidden>/base"),
        ("/srv/exports/*/rows.csv", "<hidden>/*/rows.csv"),
        ("https://127.0.0.1/a/rows.csv?X-Amz-Credential=k/eu/s3", "<hidden>/rows.csv"),
        ("https://me:password@127.0.0.1", "<hidden>/"),
    ],
)
def test_a_location_is_kept_whole_or_by_its_last_name(location, public):
    assert public_location(location) == public


def test_only_tuning_variables_keep_their_values_and_a_cid_loses_its_gateway():
    variables = MI_SERIES_ENV | {"ETH_RPC_URL": "MARKED", "MODE": "1"}
    data = {"source": "lighthouse", "cid": "https://127.0.0.1/MARKED/ipfs/bafy/rows"}
    data["gateway"] = "https://127.0.0.1/MARKED"
    assert listed_recipe({"train": {"env": variables}, "data": data}) == {
        "train": {"env": MI_SERIES_ENV | {"ETH_RPC_URL": "<hidden>", "MODE": "<hidden>"}},
        "data": {"source": "lighthouse", "cid": "bafy/rows", "gateway": "<hidden>/"},
    }


def test_a_new_recipe_field_is_left_out_until_it_is_listed():
    recipe = {"new": 1, "data": {"seq_len": 64, "new": 1, "mix": [{"weight": 2, "new": 1}]}}
    assert listed_recipe(recipe) == {"data": {"seq_len": 64, "mix": [{"weight": 2}]}}


def test_a_new_metric_pin_or_setting_is_left_out_and_a_file_loses_its_query(released):
    (path,) = (released.folder / "home" / "store").glob("source_rows/*/manifest.json")
    stored = json.loads(path.read_text())
    stored["output"]["metrics"]["new"] = "MARKED"
    stored["ingredients"]["settings"]["data.new"] = "MARKED"
    stored["ingredients"]["pinned"] |= {"new": "MARKED", "the data": {"a.csv?s=MARKED/x": "0a"}}
    entry = Entry(path.parent, Manifest.model_validate(stored))
    recipe = released.invocation({"data.path": "https://127.0.0.1/a.csv?s=MARKED/x"}).recipe
    record = stage_record(entry, SOURCE_ROWS.metrics, recipe)
    assert "MARKED" not in record.model_dump_json()
    assert (record.metrics["rows_read"], record.ingredients.pinned["the data"]) == (
        100,
        {"a.csv": "0a"},
    )
    assert stage_record(entry, Metrics, recipe).metrics == {}


def test_a_receipt_holds_the_metrics_that_a_class_declares_and_does_not_mark():
    class Part(Record):
        rows: int
        folder: Unlisted[str] | None

    class Mine(Metrics):
        name: str
        command: Unlisted[str]
        parts: dict[str, Part]
        last: Part | None

    part = {"rows": 3, "folder": "MARKED", "new": "MARKED"}
    stored = {"name": "/MARKED/x", "command": "MARKED", "parts": {"a": part}, "last": part}
    assert declared(Mine)(stored | {"new": "MARKED"}) == {
        "name": "<hidden>",
        "parts": {"a": {"rows": 3}},
        "last": {"rows": 3},
    }


def test_a_path_in_the_weights_settings_keeps_its_last_name(tmp_path):
    config = {"text_config": {"_name_or_path": "/home/me/base"}, "eos_token": "/end"}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    write_public_configs({"model/config.json": StoredFile(path, "")}, tmp_path / "out")
    public = json.loads((tmp_path / "out" / "model" / "config.json").read_text())
    assert public == {"text_config": {"_name_or_path": "base"}, "eos_token": "/end"}


def test_a_rerun_finds_a_hidden_folder_in_its_home_or_else_among_the_inputs(released, tmp_path):
    home, elsewhere = Home.from_environment(), Home(tmp_path / "elsewhere")
    receipt, inputs = read_receipt(home.releases / "tiny" / "live"), tmp_path / "inputs"
    assert receipt.recipe["model"]["name"] == f"<hidden>/{released.model.name}"
    assert restored_recipe(receipt, home, inputs, tmp_path)["model"]["name"] == str(released.model)
    with pytest.raises(UsageError, match="holds it with --inputs"):
        restored_recipe(receipt, elsewhere, inputs, tmp_path)
    (copy := inputs / released.model.name).mkdir(parents=True)
    assert restored_recipe(receipt, elsewhere, inputs, tmp_path)["model"]["name"] == str(copy)


def test_a_rerun_takes_any_device_if_the_named_card_did_not_train_the_release(released, tmp_path):
    home = Home.from_environment()
    receipt = read_receipt(home.releases / "tiny" / "live")
    written = receipt.recipe_as_written | {"hardware": {"name": "mi300x"}}
    written["train"] = written["train"] | {"backend": "trl_local"}
    receipt = receipt.model_copy(update={"recipe_as_written": written})
    assert restored_recipe(receipt, home, tmp_path, tmp_path)["hardware"]["name"] == "local"


@pytest.mark.publishing
def test_a_receipt_of_format_1_is_run_again(tmp_path, monkeypatch):
    from xtrain_dagster.cli.rerun import rerun_receipt

    monkeypatch.setattr(assembly, "launcher_resource", InProcessLauncher)
    with tarfile.open(HOMES / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    receipt = read_receipt(Home.from_environment().releases / "tiny" / "0001")
    assert receipt.recipe_as_written["model"]["name"] == "/tmp/xtrain-example/root/small"
    receipt.recipe_as_written["model"]["name"] = str(tmp_path / "root" / "small")
    comparison = rerun_receipt(receipt, None, allow_code_execution=False)
    assert comparison.stages.keys() >= {"source_rows", "checkpoint", "merged_weights"}
    assert not [each for each in comparison.conditions if "has changed or gone" in each]
