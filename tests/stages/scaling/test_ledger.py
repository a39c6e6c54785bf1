import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import product

import pytest

from tests.bench import CPU
from tests.product import xtrain_json
from tests.stages.scaling.configs import saved, tiny
from xtrain_dagster.base.errors import StageError, TransientError, UsageError, XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.pipeline.upkeep.holds import holding_store
from xtrain_dagster.stages.scaling.catalog import StudySource
from xtrain_dagster.stages.scaling.clock import CLOCK, ClockState
from xtrain_dagster.stages.scaling.dispatch import current_record, run_experiment
from xtrain_dagster.stages.scaling.ledger import Ledger, OverdrawnError, RepeatError
from xtrain_dagster.stages.scaling.runs import study_points
from xtrain_dagster.stages.scaling.stages import recipe_for
from xtrain_dagster.stages.scaling.status import Completed, Corpus, Failed, Running, Timeout
from xtrain_dagster.store.entry import Ingredients, Output
from xtrain_dagster.store.store import Store

CORPUS = Corpus(text="t", tokenizer_key="bpe", sequences_key="cut", train_tokens=10**6)
NOW = datetime.now(UTC)
BEGAN = {"queued_at": NOW, "dispatched_at": NOW, "run_id": "r"}


@pytest.fixture
def ledger():
    return Ledger(Home.from_environment(), "study")


def lasting(seconds, seed=0):
    return tiny({"max_runtime_seconds": seconds, "model_seed": seed})


def completed(seconds):
    return Completed(**BEGAN, val_losses=[3.0], used_runtime_seconds=seconds, completed_at=NOW)


def timed_out(seconds):
    reason = Timeout(partial_val_losses=[4.0])
    return Failed(**BEGAN, used_runtime_seconds=seconds, failed_at=NOW, reason=reason)


@pytest.mark.parametrize(
    ("status", "cost"),
    [
        (Running(**BEGAN), 30),
        (completed(12.5), 12.5),
        (completed(0.2), 1),
        (timed_out(41), 30),
        (timed_out(0), 1),
    ],
)
def test_the_limit_is_reserved_and_what_was_not_used_comes_back(ledger, status, cost):
    submission = ledger.submit(lasting(30), CORPUS, 100)
    assert ledger.read().budget.remaining_seconds == 70
    ledger.update(submission, status=status)
    assert dict(ledger.read().budget) == {
        "used_seconds": cost,
        "remaining_seconds": 100 - cost,
        "total_budget_seconds": 100,
    }


def test_the_whole_remainder_may_be_reserved_and_no_more(ledger):
    ledger.submit(lasting(60), CORPUS, 100)
    with pytest.raises(OverdrawnError, match=r"40\.0 of its 100 seconds left"):
        ledger.submit(lasting(40.001), CORPUS, 100)
    assert ledger.submit(lasting(40), CORPUS, 100).experiment_id == 2
    assert ledger.read().budget.remaining_seconds == 0


def test_a_repeat_is_refused_even_after_a_failure_but_the_budget_is_asked_first(ledger):
    ledger.update(ledger.submit(lasting(30), CORPUS, 100), status=timed_out(31))
    before = ledger.read()
    with pytest.raises(RepeatError, match="status: failed"):
        ledger.submit(lasting(30), CORPUS, 100)
    with pytest.raises(OverdrawnError):
        ledger.submit(lasting(30), CORPUS, 59)
    assert ledger.read() == before


@pytest.mark.parametrize(("seeds", "taken"), [([0] * 8, 1), (range(8), 3)])
def test_submissions_at_once_neither_repeat_nor_overdraw(ledger, seeds, taken):
    together = threading.Barrier(8)

    def submit(seed):
        together.wait()
        return ledger.submit(lasting(30, seed), CORPUS, 100)

    with ThreadPoolExecutor(8) as pool:
        errors = [each.exception() for each in [pool.submit(submit, seed) for seed in seeds]]
    refusal = RepeatError if taken == 1 else OverdrawnError
    assert [type(error) for error in errors if error] == [refusal] * (8 - taken)
    assert [each.experiment_id for each in ledger.read().experiments] == [*range(1, taken + 1)]


def test_the_command_refuses_a_repeat_and_an_overdraft_before_it_reads_data(
    ledger, tmp_path, capsys
):
    ledger.submit(lasting(30), CORPUS, 100)
    command = ["scaling", "run", saved(tmp_path, lasting(30)), "--study", "study", "--data", "none"]
    for budget, complaint in ((100, "already been submitted"), (59, "raise the budget")):
        code, facts = xtrain_json(capsys, *command, "--budget", budget)
        assert code == 2
        assert complaint in facts["error"]


def test_a_study_keeps_to_one_text_and_fits_one_vocabulary(ledger):
    for seed, size in enumerate([300, 270, 270]):
        config = tiny({"model.vocab_size": size, "model_seed": seed})
        ledger.update(ledger.submit(config, CORPUS, 1000), status=completed(2))
    with pytest.raises(UsageError, match="other text"):
        ledger.submit(lasting(30), CORPUS.model_copy(update={"text": "u"}), 1000)
    points, (warning,) = study_points(ledger.read())
    assert [point.parameters for point in points] == [tiny().parameters] * 2
    assert "another vocab_size: 1" in warning


def test_status_shows_the_losses_so_far_and_a_killed_run_as_queued(ledger, capsys):
    StudySource(name="study", data="text").remember(ledger.home)
    submission = ledger.submit(lasting(30), CORPUS, 100)
    ledger.update(submission, status=Running(**BEGAN), key="k")
    ClockState(val_losses=(5.0, 4.0)).write(ledger.home.store / "state" / "k" / CLOCK)
    with ledger.claim(submission.unique_id):
        assert current_record(ledger).experiments[0].status.val_losses == (5.0, 4.0)
    _, facts = xtrain_json(capsys, "scaling", "status", "study")
    assert facts["experiments"][0]["status"]["status_type"] == "queued"
    assert facts["budget_summary"]["used_seconds"] == 30


def test_a_damaged_ledger_is_never_taken_for_an_empty_one(ledger):
    ledger.submit(lasting(30), CORPUS, 100)
    ledger.path.write_text(ledger.path.read_text()[:99])
    with pytest.raises(UsageError, match="is damaged"):
        ledger.submit(lasting(30), CORPUS, 100)


def test_gc_keeps_a_studys_results_and_what_it_is_working_on(ledger):
    home = ledger.home
    ledger.update(ledger.submit(lasting(30), CORPUS, 100), status=completed(2), key="done")
    ledger.update(ledger.submit(lasting(31), CORPUS, 100), key="begun")
    kept = ["experiment/done", "state/begun", "tokenizer/bpe", "sequences/cut"]
    for name in [*kept, "experiment/orphan"]:
        (home.store / name).mkdir(parents=True)
        os.utime(home.store / name, (0, 0))
    with holding_store(home, "work"):
        (home.store / "sequences" / "new").mkdir()
        assert collect_garbage(home, {}, 0, dry_run=False).paths == (
            home.store / "experiment" / "orphan",
        )
    assert len(ledger.read().experiments) == 2
    assert not [*home.recipes.iterdir()]


@pytest.mark.parametrize(
    ("error", "status", "cost"),
    [
        (UsageError("The cards' locks cannot be written."), "queued", 30),
        (TransientError("No card came free."), "queued", 30),
        (TransientError("The worker was ended by SIGKILL."), "failed", 1),
        (StageError("The card ran out of memory."), "failed", 1),
    ],
)
def test_a_fault_before_the_clock_starts_fails_an_experiment_only_if_it_would_recur(
    ledger, error, status, cost
):
    store, config = Store(ledger.home.store), lasting(30)
    tokens = store.obtain("sequences", Ingredients(version=1), lambda _: Output(identity="tokens"))
    ledger.submit(config, CORPUS.model_copy(update={"sequences_key": tokens.path.name}), 100)
    recipe = recipe_for(StudySource(name="study", data="text").load(), config)
    invocation = Invocation(recipe, ledger.home, store, CPU)

    def execute(stage, job):
        raise error

    with pytest.raises(XtrainError, match=str(error)) as raised:
        run_experiment(invocation, ledger, config.unique_id, "run", execute, print)
    assert raised.value.exit_code == error.exit_code
    assert ledger.read().experiments[0].status.status_type == status
    assert ledger.read().budget.used_seconds == cost


def test_a_studys_fit_is_stored_under_its_runs_and_needs_neither_its_file_nor_its_text(
    ledger, tmp_path, capsys
):
    StudySource(name="study", file=tmp_path / "gone.yaml").remember(ledger.home)
    for layers, tokens in product((1, 2, 3), (2**13, 2**14, 2**15)):
        config = tiny({"model.num_hidden_layers": layers, "total_train_tokens": tokens})
        loss = 2 + 40 / config.parameters**0.4 + 20 / tokens**0.3
        status = completed(2).model_copy(update={"val_losses": (loss,)})
        ledger.update(ledger.submit(config, CORPUS, 10**4), status=status)
    command = ["scaling", "fit", "study", "--resamples", 0, "--out", tmp_path / "out"]
    code, facts = xtrain_json(capsys, *command)
    assert (code, len(facts["runs"])) == (0, 9)
    runs = hash_value([[point.model_dump() for point in study_points(ledger.read())[0]], []])
    key = Ingredients(version=1, pinned={"the runs": runs, "the resamples": 0}).key
    stored = Store(ledger.home.store).get("scaling_fit", key)
    assert stored.metrics["alpha"] == facts["parametric"]["alpha"]
    assert main([*map(str, command)]) == 0
    assert "parametric  alpha" in capsys.readouterr().out
    assert Store(ledger.home.store).get("scaling_fit", key) == stored
