"""A run that loses a rank, or is stopped, goes on with any number of devices."""

import pytest
import torch

from tests.bench import Transcript
from tests.stages.train.ranks.runs import ADAM, FSDP, METHODS, assert_alike, build, job_for
from xtrain_dagster.base.errors import StageError

pytestmark = pytest.mark.ranks

LONGER = ADAM | {"train.schedule.epochs": 2}
LOSING, STOPPING = (
    "tests.stages.train.ranks.runs:losing_a_rank",
    "tests.stages.train.ranks.runs:stopping_one_rank",
)


def state_files(bench):
    return sorted(bench.folder.glob("home/store/state/*/step-*"))


@pytest.mark.parametrize(
    ("method", "before", "after"),
    [
        ("lora", (8, FSDP), (3, FSDP)),
        ("full", (2, FSDP), (5, FSDP)),
        ("full", (3, FSDP), (1, {})),
        ("dpo", (3, FSDP), (2, {})),
        ("lora", (2, {}), (8, FSDP)),
    ],
    ids=str,
)
def test_a_state_resumes_on_another_number_of_devices(bench, on_ranks, method, before, after):
    changes, said = METHODS[method] | LONGER | {"train.save_steps": 1}, Transcript()
    alone = build(job_for(bench, changes), bench.transcript)
    with pytest.raises(StageError, match="A rank was killed or lost"):
        on_ranks(job_for(bench, changes | before[1], before[0], key="k"), bench.transcript, LOSING)
    assert len(state_files(bench)) >= (before[0] if before[1] else 1)
    job = job_for(bench, changes | after[1], after[0], key="k")
    run = build(job, said) if after[0] == 1 else on_ranks(job, said)
    assert {"Resuming after step 1 of 6.", "Resuming after step 2 of 6."} & {*said.lines}
    assert_alike(run, alone, tolerance=1e-3)


@pytest.mark.parametrize("spread", [{}, FSDP], ids=["ddp", "fsdp"])
def test_sigterm_to_one_rank_saves_all_and_resuming_changes_no_bit(bench, on_ranks, spread):
    changes = LONGER | spread | {"train.method.dropout": 0.1}
    changes |= {"train.save_steps": 1, "telemetry.save_checkpoint_strategy": "async"}
    whole = on_ranks(job_for(bench, changes, 2), bench.transcript)
    with pytest.raises(StageError, match="stopped after step 2 of 6, and saved"):
        on_ranks(job_for(bench, changes, 2), bench.transcript, STOPPING)
    assert len(state_files(bench)) == (4 if spread else 2)
    resumed = on_ranks(job_for(bench, changes, 2), bench.transcript)
    assert "Resuming after step 2 of 6." in bench.transcript.lines
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_one_bad_shard_sends_every_rank_back_to_the_state_before(bench, on_ranks, fault):
    changes = LONGER | FSDP | {"train.save_steps": 1}
    whole = on_ranks(job_for(bench, changes, 2), bench.transcript)
    with pytest.raises(StageError, match="stopped after step 2"):
        on_ranks(job_for(bench, changes, 2), bench.transcript, STOPPING)
    newest = state_files(bench)[-1]
    assert newest.name == "step-000000002.00001-of-2.pt"
    if fault == "missing":
        newest.unlink()
    else:
        newest.write_bytes(newest.read_bytes()[:-500])
    resumed = on_ranks(job_for(bench, changes, 2), bench.transcript)
    assert "Resuming after step 1 of 6." in bench.transcript.lines
    assert resumed.output.identity == whole.output.identity


def test_shards_that_were_trained_to_the_end_are_not_trained_again(bench, on_ranks):
    changes, said = LONGER | FSDP, Transcript()
    whole = on_ranks(job_for(bench, changes, 2), bench.transcript)
    with pytest.raises(StageError, match="A rank was killed or lost"):
        on_ranks(
            job_for(bench, changes, 2),
            bench.transcript,
            "tests.stages.train.ranks.runs:killed_at_export",
        )
    resumed = on_ranks(job_for(bench, changes, 2), said)
    assert "Resuming after step 6 of 6." in said.lines
    assert resumed.output.identity == whole.output.identity
