import base64
import hashlib
import json
import stat
from importlib.metadata import version

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf import json_format
from huggingface_hub import ModelCard
from in_toto_attestation.v1 import statement, statement_pb2

from tests.product import built, run_here
from xtrain_dagster.base.cid import file_cid
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.receipt.card import model_card
from xtrain_dagster.stages.receipt.keys import new_signing_key, trusted_keys
from xtrain_dagster.stages.receipt.licences import licence_fields
from xtrain_dagster.stages.receipt.verify import verify_folder


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def live(bench):
    return bench.folder / "home" / "releases" / "tiny" / "live"


def differences(folder):
    return verify_folder(folder, trusted_keys(Home.from_environment())).differences


def test_the_receipt_is_an_in_toto_statement_about_every_file_in_a_dsse_envelope(released):
    release, keys = live(released), released.folder / "home" / "keys"
    envelope = json.loads((release / "receipt.json").read_text())
    payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"]
    assert kind == "application/vnd.in-toto+json"
    serialization.load_pem_public_key((keys / "signing.pub").read_bytes()).verify(
        base64.b64decode(envelope["signatures"][0]["sig"]),
        f"DSSEv1 28 {kind} {len(payload)} ".encode() + payload,
        ec.ECDSA(hashes.SHA256()),
    )
    parsed = json_format.Parse(payload, statement_pb2.Statement())
    statement.Statement.copy_from_pb(parsed).validate()
    files = {path.relative_to(release).as_posix(): sha256(path) for path in files_under(release)}
    del files["receipt.json"], files["listing.json"]
    assert {subject.name: subject.digest["sha256"] for subject in parsed.subject} == files
    assert stat.S_IMODE((keys / "signing.key").stat().st_mode) == 0o600
    assert sha256(released.folder / "out" / "receipt.json") == sha256(release / "receipt.json")


def test_each_item_is_as_measured_or_null_with_the_reason(released):
    receipt = read_receipt(live(released))
    (shard,) = (released.folder / "home" / "store").glob("dataset_shards/*/train-*.parquet")
    assert receipt.measured["dataset_cids"] == {shard.name: file_cid(shard)}
    assert receipt.stages["dataset_shards"].files[shard.name] == sha256(shard)
    assert receipt.measured["yaml_hash"] == sha256(released.folder / "recipes" / "tiny.yaml")
    assert receipt.measured["eval_report"]["eval_report"]["verdict"] == "pass"
    assert receipt.stages["checkpoint"].origin.versions["torch"] == version("torch")
    nulls = {name for name, value in receipt.measured.items() if value is None}
    assert nulls == set(receipt.not_measured) >= {"rocm_version", "gfx_arch"}
    assert "not ROCm" in receipt.not_measured["rocm_version"]


def test_the_energy_is_the_sum_over_the_metered_stages(released):
    for stage, joules in (("checkpoint", 7.2e6), ("eval_report", 1.8e6)):
        (path,) = (released.folder / "home" / "store").glob(f"{stage}/*/manifest.json")
        manifest = json.loads(path.read_text())
        manifest["output"]["usage"] = {"energy_joules": joules, "energy_source": "a test's meter"}
        path.write_text(json.dumps(manifest))
    outcome = run_here("tiny", only=["receipt"], force=["receipt"])
    receipt = read_receipt(outcome.stages["receipt"].path)
    others = [s.usage for n, s in receipt.stages.items() if n not in ("checkpoint", "eval_report")]
    rest = sum(usage.energy_kwh or 0 for usage in others if usage)
    assert receipt.measured["energy_kwh"] == pytest.approx(2.5 + rest)
    assert receipt.stages["checkpoint"].usage.energy_source == "a test's meter"


def test_another_licence_makes_a_release_whose_card_has_it_and_keeps_text_as_text(released):
    words = "<script>x</script> | [a](b)\n---\nlicense: mit"
    changes = {"meta.license": "CC-BY-4.0", "meta.description": json.dumps(words)}
    outcome = run_here("tiny", overrides=changes)
    assert built(outcome) == ["serving_bundle", "receipt", "published_listing"]
    card = ModelCard.load(live(released) / "README.md")
    (result,) = card.data.eval_results
    score = outcome.stages["eval_report"].metrics["tasks"]["topics"]["score"]
    assert (card.data.license, result.dataset_name, result.metric_value) == (
        "cc-by-4.0",
        "topics",
        score,
    )
    assert r"\<script\>x\</script\> \| \[a\](b) --- license: mit" in card.text
    assert "Of 100 rows read, 100 were kept for training" in card.text


def test_a_licence_that_the_hub_lacks_goes_by_its_own_name():
    assert licence_fields("Acme Internal") == {"license": "other", "license_name": "acme-internal"}


def test_a_receipt_is_made_again_if_its_key_or_files_changed_before_the_release(released):
    first, port = live(released).resolve(), {"serve.port": 9001}
    built(run_here("tiny", overrides=port, to="receipt"))
    (released.folder / "home" / "keys" / "signing.key").unlink()
    new_signing_key(Home.from_environment())
    built(run_here("tiny", overrides=port, force=["eval_report"]))
    assert read_receipt(live(released)).key_id != read_receipt(first).key_id
    assert differences(live(released)) == differences(first) == ()


def test_a_key_that_cannot_sign_stops_the_run_before_training(bench, monkeypatch):
    monkeypatch.setenv("XTRAIN_SIGNING_KEY", "-----BEGIN hush")
    outcome = run_here(bench.recipe())
    assert outcome.exit_code == 2
    assert outcome.error.startswith("XTRAIN_SIGNING_KEY must be the path of a key file")
    assert "hush" not in outcome.error


def test_the_card_says_how_the_release_was_asked_and_quotes_no_row(released):
    receipt = read_receipt(live(released))
    receipt.recipe["data"] |= {"system_prompt": "Sort it.", "labels": ["spam", "ham"]}
    card = model_card(receipt, Answering(system_prompt="Sort it.", labels=("ham", "spam")))
    assert "'content': 'Sort it.'" in card
    assert "held to its 2 labels" in card
    assert "The labels: spam, ham." in card

    receipt.recipe["data"]["labels"] = "auto"
    card = model_card(receipt, Answering(system_prompt="In the rows.", labels=("Ann", "Bert")))
    assert "needs the system prompt that its training rows share" in card
    assert not any(text in card for text in ("Sort it.", "In the rows.", "Bert"))
    assert "held to a JSON schema" in model_card(receipt, Answering(answer_schema={"type": "null"}))
