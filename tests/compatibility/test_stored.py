"""What earlier versions stored opens, whole, in this one. Never rewrite an archive to pass."""

import json
import shutil
import socket
import tarfile
from pathlib import Path

import pytest
import yaml

from tests.apps.api.rig import Api
from tests.bench import Bench
from tests.product import built, run_here, xtrain_json
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.quarantine.record import read_entries
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.store.store import Store
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.feedback import FeedbackLog

ARCHIVES = sorted(Path(__file__).with_name("homes").glob("*.tar.xz"))
BEFORE_TEACHERS = ("0.1.0.tar.xz", "0.2.0.tar.xz", "0.2.0-labels.tar.xz")
BEFORE_FEEDBACK = (*BEFORE_TEACHERS, "0.2.0-teachers.tar.xz")


def homes_but(names):
    paths = [path for path in ARCHIVES if path.name not in names]
    ids = [path.name.removesuffix(".tar.xz") for path in paths]
    return pytest.mark.parametrize("home", paths, ids=ids, indirect=True)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def home(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return Home.from_environment()


def test_the_first_versions_archive_is_still_here():
    assert ARCHIVES[0].name == "0.1.0.tar.xz"


def test_every_store_entry_opens_with_its_files_intact(home):
    store, manifests = Store(home.store), sorted(home.store.glob("*/*/manifest.json"))
    assert {"source_rows", "checkpoint", "receipt"} <= {path.parts[-3] for path in manifests}
    for path in manifests:
        entry = store.get(*path.parts[-3:-1])
        assert entry.identity == json.loads(path.read_text())["output"]["identity"]


def test_how_a_run_ended_is_read_and_written_under_its_stored_names(home):
    path, attempts = home.recipes / "tiny" / "last_run.json", Attempts(home, "tiny")
    stored = json.loads(path.read_text()) | {"passing": True}
    path.write_text(json.dumps(stored))
    attempt = attempts.read(whole=False)
    assert attempt.transient
    attempts.write(attempt, whole=False)
    written = json.loads(path.read_text())
    assert written["passing"] is True
    assert set(stored) <= set(written)


def test_the_releases_list_verify_and_roll_back(home, capsys):
    listed = xtrain_json(capsys, "releases", "tiny")[1]["releases"]
    assert [(each["release"], each["live"]) for each in listed] == [(1, False), (2, True)]
    for number in (1, 2):
        code, found = xtrain_json(capsys, "verify", "tiny", "--release", number)
        assert (code, found["differences"]) == (0, [])
    assert xtrain_json(capsys, "rollback", "tiny")[1]["release"] == 1
    assert open_release(home.releases / "tiny" / "live").listing.number == 1


def test_a_release_answers_a_file(home, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("input\none\ntwo\n")
    code, _ = xtrain_json(capsys, "predict", "tiny", "new.csv", "--output", "answered.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "answered.jsonl").read_text().splitlines()]
    assert (code, [(row["input"], row["release"]) for row in rows]) == (0, [("one", 2), ("two", 2)])
    assert all(row["prediction"] for row in rows)


def test_the_recipe_goes_on_from_its_stored_rows_and_releases(home, tmp_path):
    changes = {"model.name": str(tmp_path / "root" / "small"), "serve.port": 9001}
    assert main(["new-key"]) == 0  # The archive holds no private key.
    outcome = run_here("tiny", overrides=changes)
    assert "published_listing" in built(outcome)
    assert outcome.stages["published_listing"].metrics["release"] == 3


@homes_but(BEFORE_TEACHERS)
def test_a_taught_release_opens_and_its_replies_answer_again(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("An endpoint was asked."))
    code, found = xtrain_json(capsys, "verify", "taught")
    assert (code, found["differences"]) == (0, [])
    live = home.releases / "taught" / "live"
    receipt, report = read_receipt(live), Report.read(live / "reports" / "eval_report" / REPORT)
    assert receipt.written_rows == {"scripted-teacher": 20}
    assert receipt.judge.name == report.judging.judge == "scripted-judge"

    for stage in ("written_rows", "judge_test"):
        shutil.rmtree(home.store / stage)
    recipe = yaml.safe_load((tmp_path / "recipes" / "taught.yaml").read_text())
    del recipe["model"]
    bench = Bench(tmp_path, tmp_path / "root" / "small")
    again = bench.build("judge_test", recipe, "taught")
    written, tested = (again[stage].output.metrics for stage in ("written_rows", "judge_test"))
    assert (written["written"], written["requests"], written["stored"]) == (20, 0, 20)
    assert (again["judge_test"].status, tested["suites"]["topics"]["passed"]) == ("built", True)


@homes_but(BEFORE_FEEDBACK)
def test_feedback_captures_redaction_and_quarantine_are_all_still_there(home, capsys):
    code, found = xtrain_json(capsys, "verify", "served")
    assert (code, found["differences"]) == (0, [])
    assert "email" in open_release(home.releases / "served" / "live").answering.redaction.kinds
    assert Captures(home, "served").find("chatcmpl-1").answer["content"] == "fruit"
    ((number, entry),) = FeedbackLog(home, "served").entries()
    assert (number, entry.correction["content"]) == (1, "tool")
    (aside,) = read_entries(home, "served").values()
    assert aside.file == "broken.csv"


def test_a_finished_job_keeps_its_status_and_artifacts(home, tmp_path):
    api = Api(tmp_path)
    assert (api.names(), api.status()["status"]) == (["j1"], "completed")
    (checkpoint,) = api.artifacts()["checkpoints"]
    assert (Path(checkpoint["path"]) / "adapter_model.safetensors").is_file()
