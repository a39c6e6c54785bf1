"""TensorBoard, MLflow and W&B, each read back with its own library."""

import json
import math
import struct
from os.path import getmtime

import pytest

from tests.telemetry.receiver import Receiver
from tests.telemetry.scripts import events, play, steps
from xtrain_dagster.base.files import files_under
from xtrain_dagster.recipe.telemetry import Mlflow, TensorBoard, Wandb

pytestmark = pytest.mark.services

KEY = "hush" * 10
AWKWARD = {"run_name": "../it's 100%", "session_tag_or_fn": "a' OR '1'='1"}


def losses(*values):
    return [call for loss in values for call in steps(1, end=[10, loss])]


def interrupted_run(tmp_path, exporter):
    """Steps 1 to 3, then from step 2 on again."""
    odd = ("log", {"../rewards/my:fn (mean)": 7.0})
    jobs = [[("train_start",), *losses(4, 3, 2.5)], [("train_start", 1), *losses(2, math.inf), odd]]
    for number, calls in enumerate(jobs, 1):
        options = {"exporters": [exporter], "flush_seconds": 180, "start": 1000.0 * number}
        assert play(tmp_path / "t.jsonl", calls, base=AWKWARD, **options).notices == ()


def files_with_the_key(folder):
    return [path for path in files_under(folder) if KEY.encode() in path.read_bytes()]


def test_tensorboard_shows_one_curve_without_the_lost_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interrupted_run(tmp_path, TensorBoard())
    (folder,) = (tmp_path / "out" / "tensorboard").iterdir()
    board = EventAccumulator(str(folder)).Reload()
    curve = [(point.step, point.value) for point in board.Scalars("train/loss")]
    assert curve == [(1, 4), (2, 2), (3, math.inf)]
    assert board.Scalars("summary/steps_repeated")[-1].value == 2


@pytest.mark.parametrize("uri", [None, "file:mlruns"])
def test_mlflow_gets_both_jobs_in_one_run(uri, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    interrupted_run(tmp_path, Mlflow(tracking_uri=uri, experiment="shop bots"))
    client = MlflowClient(uri or f"sqlite:///{tmp_path}/out/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("shop bots").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    curve = [(m.step, m.value) for m in sorted(history, key=lambda m: m.timestamp)]
    assert curve[:4] == [(1, 4), (2, 3), (3, 2.5), (2, 2)]
    assert (run.info.status, run.info.run_name) == ("FINISHED", "../it's 100%")
    assert run.data.tags["global_batch_size"] == "8"
    assert run.data.metrics["train/__/rewards/my_fn__mean_"] == 7


def wandb_records(path):
    """W&B's log is LevelDB's: after a 7-byte header, framed records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_offline_gets_a_run_for_each_job_in_one_group(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with Receiver() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        interrupted_run(tmp_path, Wandb(project="a/b"))
    assert server.requests == []
    logs = sorted((tmp_path / "out" / "wandb").glob("offline-run-*/*.wandb"), key=getmtime)
    records = [record for log in logs for record in wandb_records(log)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 2
    assert len({(run.project, run.run_group) for run in runs}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    curve = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert curve == [(1, 4), (2, 3), (3, 2.5), (2, 2), (3, math.inf)]
    assert files_with_the_key(tmp_path) == []


@pytest.mark.parametrize("exporter", [Mlflow(), Wandb(mode="online")], ids=["mlflow", "wandb"])
def test_a_server_that_refuses_the_key_costs_a_notice_that_does_not_hold_it(
    exporter, tmp_path, monkeypatch, capfd
):
    path = tmp_path / "t.jsonl"
    with Receiver(401) as server:
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        for name in ("MLFLOW_TRACKING_TOKEN", "WANDB_API_KEY"):
            monkeypatch.setenv(name, KEY)
        calls = [("train_start",), *losses(4, 3)]
        summary = play(path, calls, exporters=[exporter], flush_seconds=120)
    assert any(headers["Authorization"] for _, headers, _ in server.requests)
    assert f"{exporter.kind} exporter failed" in summary.notices[0]
    assert len(events(path, "training_step")) == 2
    assert KEY not in f"{summary}{capfd.readouterr()}"
    assert files_with_the_key(tmp_path) == []
