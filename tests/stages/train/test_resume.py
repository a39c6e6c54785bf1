import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.bench import Transcript
from tests.paths import ROOT
from tests.stages.train.rig import Trained, checkpoint_job, token_rows, train
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.grace import GRACE_FILE, grace_file, grace_seconds
from xtrain_dagster.stages.train import disk
from xtrain_dagster.stages.train.objectives.supervised import Supervised

DROPOUT = {"train.method.dropout": 0.1}
SAMPLING = {
    "train.method.rewards": [{"name": "regex", "pattern": "[a-z]{3}"}],
    "train.method.max_completion_tokens": 3,
    "train.batch.per_device": 32,
}


@dataclass
class StopAfter(Transcript):
    step: int = 3

    def progress(self, done, total, note=""):
        if total and done == self.step:
            signal.raise_signal(signal.SIGTERM)


def stop(bench, changes=None, step=3, **options):
    with pytest.raises(StageError, match=f"stopped after step {step} of .* Run again to continue"):
        train(bench, changes, reporter=StopAfter(step=step), **options)


def state_files(bench):
    return sorted(bench.folder.glob("home/store/state/*/step-*"))


def assert_same_run(resumed, whole):
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert resumed.history.curve == whole.history.curve
    assert resumed.history.validations == whole.history.validations
    assert resumed.history.tokens == whole.history.tokens


@pytest.mark.faults
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(bench):
    validation, rows = (
        token_rows(bench.model, "lora", 8, seed=1),
        token_rows(bench.model, "lora", 96),
    )
    recipes = [
        DROPOUT | {"train.save_steps": 2},
        {"train.method.kind": "full", "train.save_steps": 1},
    ]
    recipes[1]["telemetry.save_checkpoint_strategy"] = "async"
    whole = [train(bench, changes, rows, validation) for changes in recipes]
    jobs = [checkpoint_job(bench, changes, rows, validation) for changes in recipes]
    moments = [3, "save", 9, 14, 20]  # An epoch is 12 steps, and step 9 is validated.
    (bench.folder / "jobs").write_bytes(pickle.dumps([(job, moments) for job in jobs]))
    command = [sys.executable, "-m", "tests.stages.train.killer", "jobs", "attempts"]
    root = ROOT
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(root)}, check=True, timeout=600)
    for job, run, attempts in zip(
        jobs, whole, json.loads(Path("attempts").read_text()), strict=True
    ):
        assert [each["status"] for each in attempts] == [-signal.SIGKILL] * 5 + [0]
        assert attempts[1]["torn"]
        resumed_from = next(line for line in attempts[-1]["said"] if line.startswith("Resuming"))
        assert int(resumed_from.split()[3]) >= 18
        assert attempts[-1]["said"][-1] == f"identity {run.output.identity}"
        assert_same_run(Trained(job.out, run.output), run)


@pytest.mark.parametrize(
    "changes",
    [
        DROPOUT | {"data.packing": True, "train.batch.per_device": 2},
        {"train.method.kind": "qlora", "train.optimizer.name": "adamw_8bit", "train.method.r": 64},
        {"train.optimizer.name": "lion"},
        {"train.optimizer.name": "adafactor"},
        {"train.method.kind": "dpo"},
        {"train.method.kind": "kto", "train.method.adapter.r": 4},
        {"train.method.kind": "grpo"} | SAMPLING,
    ],
    ids=lambda changes: str([*changes.values()][:2]),
)
def test_sigterm_saves_first_and_the_next_run_goes_on_from_there(bench, changes):
    validation = token_rows(bench.model, changes.get("train.method.kind", "lora"), 4, seed=1)
    whole = train(bench, changes, validation=validation)
    stop(bench, changes, validation=validation)
    transcript = Transcript()
    assert_same_run(train(bench, changes, validation=validation, reporter=transcript), whole)
    assert transcript.steps[0][0] == 3


def test_sigterm_in_the_middle_of_a_step_drops_that_step_at_once(bench, monkeypatch):
    whole, measure, finished = train(bench), Supervised.measure, []

    def interrupted(self, rows, step, backward):
        measured = measure(self, rows, step, backward)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        finished.append(step)
        return measured

    with monkeypatch.context() as patch:
        patch.setattr(Supervised, "measure", interrupted)
        with pytest.raises(StageError, match="stopped after step 2"):
            train(bench)
    assert finished == [0, 1]
    assert_same_run(train(bench), whole)


def test_training_asks_for_the_time_that_its_state_takes_to_save(bench, tmp_path, monkeypatch):
    monkeypatch.setenv(GRACE_FILE, str(grace_file(tmp_path / "job")))
    monkeypatch.setattr(disk, "SLOW_BYTES_PER_SECOND", 1000)
    stop(bench, {"train.method.kind": "full"}, step=1)
    seconds = state_files(bench)[0].stat().st_size / 1000
    assert grace_seconds(tmp_path / "job") == pytest.approx(seconds, rel=0.05)


def test_old_states_are_pruned_and_a_damaged_one_is_passed_over(bench):
    changes = {"train.save_steps": 1}
    whole = train(bench, changes)
    stop(bench, changes, step=5)
    older, newest = state_files(bench)
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = b"\xff" * 200
    newest.write_bytes(content)
    assert_same_run(train(bench, changes), whole)
    assert older.name == "step-000000004.pt"
    assert "Resuming after step 4 of 6." in bench.transcript.lines


def test_a_resumed_run_keeps_the_threads_and_micro_batch_that_it_began_with(bench, monkeypatch):
    stop(bench)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert train(bench).metrics["threads"] == 1


def test_an_async_save_lets_training_go_on_and_writes_the_state_it_was_given(bench, monkeypatch):
    changes = {"train.save_steps": 2, "telemetry.save_checkpoint_strategy": "async"}
    whole, save, went_on = train(bench, changes), torch.save, threading.Event()

    def held_back(state, file):
        assert went_on.wait(60), "training waited for the save"
        save(state, file)

    class Release(StopAfter):
        def progress(self, done, total, note=""):
            if done == 3:
                went_on.set()
            super().progress(done, total, note)

    monkeypatch.setattr(torch, "save", held_back)
    with pytest.raises(StageError, match="stopped after step 3"):
        train(bench, changes, reporter=Release())
    state_files(bench)[-1].unlink()
    assert_same_run(train(bench, changes), whole)
    assert "Resuming after step 2 of 6." in bench.transcript.lines


def test_a_full_disk_is_named_and_the_earlier_state_survives(bench, monkeypatch):
    def full(state, file):
        raise OSError(28, "No space left on device")

    stop(bench, step=2)
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(StageError, match=r"Could not save .* No space left"):
        train(bench, {"train.save_steps": 1})
    assert [path.name for path in state_files(bench)] == ["step-000000002.pt"]
