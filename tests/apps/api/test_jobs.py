"""Jobs from their request to their artifacts, with their Dagster runs executed in this process."""

import io
import json
import math
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.apps.api.bodies import (
    LORA,
    ROWS,
    classic_sft,
    dialogs,
    pairs,
    rows_dataset,
    stock,
    turns,
    v1_dpo,
    v1_sft,
)
from tests.apps.api.oracle import answer_loss, load
from tests.apps.api.rig import CLASSIC_SFT, DPO, SFT, V1
from tests.product import xtrain_json
from tests.tiny import FILLERS, write_jsonl
from xtrain_dagster.resources.launcher import InProcessLauncher, WorkerLauncher

DATA = "training_config.data_config"


@pytest.fixture
def real(api, tiny_model):
    stock(api.root, tiny_model)


def delete(api, job_uuid):
    return api.client.delete(f"{V1}/job", params={"job_uuid": job_uuid}).status_code


def test_a_job_is_one_queued_run_of_adhoc_however_often_the_dispatcher_restarts(api, works):
    api.post(SFT, v1_sft())
    for _ in range(2):
        works.dispatcher.turn()
        works.restart()
    (run,) = works.runs()
    assert (run.job_name, run.status.value) == ("adhoc_pipeline", "QUEUED")
    assert (run.tags["xtrain/job"], run.run_id) == ("j1", api.status()["run_id"])
    assert "published_listing" not in {key.path[-1] for key in run.asset_selection}
    assert (api.status()["status"], delete(api, "j1")) == ("scheduled", 409)
    api.cancel()
    works.dispatcher.turn()
    assert (api.status()["status"], works.runs()[0].status.value) == ("cancelled", "CANCELED")
    assert (delete(api, "j1"), api.names()) == (200, [])


def test_a_jobs_adapter_has_the_reported_loss_and_outlasts_gc(api, works, real, capsys):
    api.post(CLASSIC_SFT, classic_sft(api.root))
    status = works.finish()
    assert status["resources_allocated"]["kind"] in ("cpu", "cuda", "rocm", "mps")
    assert status["scheduled_at"] < status["started_at"] < status["completed_at"]
    assert "checkpoint: Step 12: validation loss" in api.job_log()

    before = api.artifacts()
    assert xtrain_json(capsys, "gc", "--older-than", 0)[0] == 0
    assert not list(api.home.store.glob("checkpoint/*"))
    for run in works.runs():
        works.instance.delete_run(run.run_id)
    works.dispatcher.turn()
    assert (api.status(), api.artifacts()) == (status, before)

    (checkpoint,) = before["checkpoints"]
    assert (checkpoint["iters"], checkpoint["epoch"], before["metrics"]["steps"]) == (12, 2, 12)
    tuned = answer_loss(*load(checkpoint["base_model"], checkpoint["path"]), ROWS[64:])
    untuned = answer_loss(*load(checkpoint["base_model"]), ROWS[64:])
    assert checkpoint["training_metrics"]["validation_loss"] == pytest.approx(tuned, rel=0.02)
    assert checkpoint["training_metrics"]["perplexity"] == pytest.approx(math.exp(tuned), rel=0.1)
    scored = before["evaluations"]["validation_loss"]
    assert (scored["score"], scored["baseline"]) == pytest.approx((tuned, untuned), rel=0.02)
    assert tuned < 0.9 * untuned

    archive = api.client.get(f"{V1}/job/artifacts/archive", params={"job_uuid": "j1"})
    with tarfile.open(fileobj=io.BytesIO(archive.content)) as tar:
        packed = {member.name: tar.extractfile(member).read() for member in tar}
    assert packed == {file["name"]: api.client.get(file["url"]).content for file in before["files"]}
    weights = Path(checkpoint["path"], "adapter_model.safetensors").read_bytes()
    assert packed["checkpoint/adapter/adapter_model.safetensors"] == weights
    assert "evaluation/report.html" in packed


@pytest.mark.api
@pytest.mark.parametrize("kind", ["full", "dora", "qlora"])
def test_each_algorithm_trains_what_it_says(api, works, real, kind):
    rows = [
        {"chat_completion_input": json.dumps(turns(row)[:1]), "expected_answer": row["completion"]}
        for row in ROWS[:40]
    ]
    api.post("/v1/datasets", rows_dataset("instruct", rows))
    config = {**LORA, "type": "LoRA", "use_dora": kind == "dora", "quantize_base": kind == "qlora"}
    changes = {
        "algorithm_config": ... if kind == "full" else config,
        f"{DATA}.dataset_id": "instruct",
        f"{DATA}.data_format": "instruct",
        "logger_config.exporters": ["tensorboard"] * (kind == "full"),
    }
    if kind == "full":
        pytest.importorskip("tensorboard")
    api.post(SFT, v1_sft(changes))
    folder = Path(works.finish()["checkpoints"][0]["path"])
    artifacts = api.artifacts()
    assert (artifacts["metrics"]["method"], artifacts["metrics"]["train_rows"]) == (kind, 40)
    assert (folder / "base_quantization.json").exists() == (kind == "qlora")
    if kind == "full":
        assert answer_loss(*load(folder), ROWS[:40]) < answer_loss(
            *load(api.root / "tiny"), ROWS[:40]
        )
        assert any("tfevents" in file["name"] for file in artifacts["files"])
        assert "logger_config" not in str(api.status()["notices"])
        api.post(SFT, v1_sft(changes | {"job_uuid": "again"}))
        assert "logger_config did not apply" in works.finish("again")["notices"][-1]
    else:
        adapter = load(api.root / "tiny", folder)[0].peft_config["default"]
        assert (adapter.use_dora, adapter.target_modules) == (kind == "dora", {"q_proj", "o_proj"})


@pytest.mark.api
def test_dpo_starts_from_an_earlier_jobs_adapter_which_cannot_be_deleted_under_it(api, works, real):
    api.post("/v1/datasets", rows_dataset("pairs", pairs(ROWS[:32])))
    api.post(SFT, v1_sft())
    assert "has no checkpoint" in api.refusal(DPO, v1_dpo("job:j1"))
    (first,) = works.finish()["checkpoints"]
    barely = {"training_config.optimizer_config.lr": 1e-9}
    api.post(DPO, v1_dpo(first["identifier"], barely))
    assert delete(api, "j1") == 409
    (second,) = works.finish("dpo")["checkpoints"]
    # Its reference is the model that it starts from, so the margin is 0 and the loss is ln 2.
    assert second["training_metrics"]["train_loss"] == pytest.approx(math.log(2), abs=0.01)
    tuned = answer_loss(*load(first["base_model"], first["path"]), ROWS[64:])
    assert answer_loss(*load(second["path"]), ROWS[64:]) == pytest.approx(tuned, rel=0.02)
    assert tuned < 0.95 * answer_loss(*load(first["base_model"]), ROWS[64:])

    api.post(DPO, v1_dpo(first["path"], {"job_uuid": "light", "algorithm_config.lora": LORA}))
    assert works.finish("light")["checkpoints"][0]["base_model"] == first["path"]
    assert [delete(api, name) for name in ("j1", "light", "j1")] == [409, 200, 200]


@pytest.mark.api
def test_bad_data_fails_a_job_once_and_a_worse_model_does_not(api, works, real):
    api.post("/v1/datasets", rows_dataset("odd", [{"q": n} for n in range(20)]))
    api.post(SFT, v1_sft({f"{DATA}.dataset_id": "odd"}))
    status = works.finish(expected="failed")
    assert "only q" in status["error"]
    assert status["checkpoints"] == []
    assert len(works.runs()) == 1
    api.post(SFT, v1_sft({"job_uuid": "good"}))
    works.finish("good")
    wrong = [row | {"completion": " ".join(FILLERS)} for row in ROWS[:64]]
    write_jsonl(api.root / "train.jsonl", dialogs(wrong))
    api.post(CLASSIC_SFT, classic_sft(api.root, {"job_uuid": "worse", "model": "job:good"}))
    works.finish("worse")
    assert api.artifacts("worse")["evaluations"]["validation_loss"]["delta"] < -1


@pytest.mark.api
def test_a_transient_fault_gets_two_more_runs_and_no_more(api, works, real, monkeypatch):
    def unreachable(*_):
        raise TimeoutError("no answer")

    monkeypatch.setattr(WorkerLauncher, "run", unreachable)
    api.post(SFT, v1_sft())
    assert "no answer" in works.finish(expected="failed")["error"]
    assert len(works.runs()) == 3


@pytest.mark.api
def test_a_search_ends_on_its_best_trials_checkpoint_and_sends_nothing(
    api, works, real, monkeypatch
):
    launches = []

    def watched(self, context, work, reporter):
        launches.append((work.name, work.job.invocation))
        return InProcessLauncher.run(self, context, work, reporter)

    monkeypatch.setattr(WorkerLauncher, "run", watched)
    monkeypatch.setenv("XTRAIN_SEND", "1")
    api.post("/v1/datasets", rows_dataset("val", dialogs(ROWS[64:])))
    search = {"space": {"train.optimizer.lr": [0.002, 0.01, 1e9]}}
    api.post(
        SFT, v1_sft({f"{DATA}.validation_dataset_id": "val"}) | {"hyperparam_search_config": search}
    )
    while len(works.runs()) < 2:
        works.dispatcher.turn()
        for run in works.runs("QUEUED"):
            works.execute(run)
    works.restart()
    status = works.finish()

    trials = {trial["values"]["train.optimizer.lr"]: trial for trial in status["trials"]}
    assert (trials[0.01]["state"], trials[1e9]["state"]) == ("complete", "pruned")
    assert trials[0.01]["loss"] < trials[0.002]["loss"]
    assert status["checkpoints"][0]["training_metrics"]["validation_loss"] == trials[0.01]["loss"]
    assert "training_config.optimizer_config.lr" in status["ignored"]
    built = [name for name, _ in launches]
    assert (built.count("token_shards"), built.count("checkpoint"), len(works.runs())) == (1, 3, 4)
    assert not any(
        invocation.send or invocation.recipe.publish.enabled for _, invocation in launches
    )
    names = {file["name"] for file in api.artifacts()["files"]}
    assert {"search/trials.csv", "search/trials.png", "recipe.yaml"} <= names


@pytest.mark.api
def test_a_damaged_job_does_not_hold_up_the_others(api, works, capsys):
    for name in ("damaged", "j1"):
        api.post(SFT, v1_sft({"job_uuid": name}))
        api.cancel(name)
    (api.folder("damaged").path / "state.json").write_text("{")
    works.dispatcher.turn()
    assert api.status()["status"] == "cancelled"
    assert api.folder("damaged").name in capsys.readouterr().err
    shutil.rmtree(api.folder("damaged").path)
    assert api.names() == ["j1"]
