import dagster as dg
import pytest

from xtrain_dagster.base.home import Home
from xtrain_dagster.resources import run_history as history


@pytest.mark.parametrize(
    ("tags", "had_lock", "shared", "reaped"),
    [
        ({}, True, True, True),
        ({}, False, False, True),
        ({}, False, True, False),
        ({"dagster/image": "xtrain"}, True, False, False),
    ],
    ids=["killed", "killed before its first step", "another project's", "a pod's"],
)
def test_which_silent_runs_are_taken_for_dead(
    tmp_path, monkeypatch, tags, had_lock, shared, reaped
):
    monkeypatch.setattr(history, "UNHELD_SECONDS", 0)
    home = Home(tmp_path)
    with dg.DagsterInstance.ephemeral(settings={"run_monitoring": {"enabled": True}}) as instance:
        run = instance.add_run(dg.DagsterRun("job", status=history.Status.STARTED, tags=tags))
        if had_lock:
            home.locks.mkdir()
            (home.locks / f"run-{run.run_id}.lock").touch()
        history.reap_killed_runs(instance, home, shared=shared)
        assert instance.get_run_by_id(run.run_id).is_finished == reaped


def test_a_command_killed_after_its_last_step_is_known_to_be_dead_at_once(tmp_path):
    home = Home(tmp_path)
    with dg.DagsterInstance.ephemeral() as instance:
        run = instance.add_run(dg.DagsterRun("job", status=history.Status.STARTED))
        with history.holding(home, run.run_id, whole=True):
            (lock,) = home.locks.iterdir()
            history.reap_killed_runs(instance, home)
        history.reap_killed_runs(instance, home)
        assert not instance.get_run_by_id(run.run_id).is_finished
        lock.touch()  # As a kill leaves it
        history.reap_killed_runs(instance, home)
        assert instance.get_run_by_id(run.run_id).is_finished
        assert not lock.exists()
