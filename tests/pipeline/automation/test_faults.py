"""SIGKILL at seeded moments, to workers, runs and the daemon."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from filelock import FileLock

from tests.daemon import Up, descendants, live, runs, workers_under
from tests.product import STAGES, XTRAIN, built, gated_recipe, run_here, xtrain
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.receipt.keys import trusted_keys
from xtrain_dagster.stages.receipt.verify import verify_folder

CHANGES = {
    "autotune": {"budget_seconds": 10},
    "quantize": {"ptpc": False, "calibration_rows": 8},
    "train.save_steps": 20,
    "automation": {"on_new_data": True, "settle_seconds": 0, "retry_seconds": [0] * 50},
}
IN_WORKERS = STAGES[:8]


def results(outcome):
    folders = [
        outcome.stages[name].path
        for name in ("dataset_shards", "token_shards", "published_listing")
    ]
    return [
        {
            path.relative_to(folder): hash_file(path)
            for suffix in ("parquet", "safetensors")
            for path in folder.rglob(f"*.{suffix}")
        }
        for folder in folders
    ]


def has_begun(home, stage, since):
    path = home.recipes / "tiny" / f"{stage}.begun"
    try:
        scratch = home.releases / "tiny" / ".scratch"
        return (scratch if stage == "published_listing" else path).stat().st_mtime >= since
    except FileNotFoundError:
        return False


def no_half_release(home):
    registry = Registry(home.releases / "tiny")
    for release in registry.snapshot().releases:
        assert verify_folder(registry.folder(release.number), trusted_keys(home)).differences == ()
    return True


def kill_in_command(home, stage, victim, rng):
    """Gives whether the signal found its victim alive."""
    since, forced = time.time() - 0.01, [] if stage == "published_listing" else ["--force", stage]
    with subprocess.Popen(
        [*XTRAIN, "run", "tiny", *forced], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None and not (
            has_begun(home, stage, since) and (stage not in IN_WORKERS or workers_under(run.pid))
        ):
            time.sleep(0.03 if stage in IN_WORKERS else 0.005)
        longest = {"checkpoint": 3, "source_rows": 0.1, "dataset_shards": 0.1}
        longest |= {"published_listing": 0.4}
        time.sleep(rng.uniform(0, longest.get(stage, 1 if stage in IN_WORKERS else 0.01)))
        family, workers = descendants(run.pid), workers_under(run.pid)
        hit = False
        with suppress(ProcessLookupError):
            if run.poll() is None and (victim == "run" or workers):
                os.kill(run.pid if victim == "run" else workers[0].pid, signal.SIGKILL)
                hit = True
    wait_for(lambda: all(has_ended(each.pid) for each in family), seconds=30)
    return hit


def kill_under_daemon(up, victim, rng):
    workers = wait_for(lambda: workers_under(up.process.pid) or live(), 400)
    if not isinstance(workers, list):
        return False
    time.sleep(rng.uniform(0, 1))
    if victim == "up":
        up.stop(signal.SIGKILL)
    else:
        children = psutil.Process(up.process.pid).children()
        (daemon,) = (c for c in children if "dagster-daemon" in " ".join(c.cmdline()))
        family = descendants(up.process.pid)
        daemon.kill()
        wait_for(lambda: up.process.poll() is not None)  # systemd would start it again
        wait_for(lambda: all(has_ended(each.pid) for each in family))
    up.start()
    return True


@pytest.mark.parametrize(
    ("in_commands", "under_daemon"),
    [pytest.param(3, 0, marks=pytest.mark.faults), pytest.param(196, 4, marks=pytest.mark.soak)],
)
def test_killed_runs_end_where_an_undisturbed_one_does(
    bench, monkeypatch, in_commands, under_daemon
):
    recipe, rng, hits = gated_recipe(bench, CHANGES), random.Random(7), Counter()
    earlier = set(psutil.Process().children(recursive=True))  # Other tests' fork servers.
    calm = Home(bench.folder / "calm")
    assert xtrain("run", recipe, XTRAIN_HOME=str(calm.root)).returncode == 0
    with monkeypatch.context() as patch:
        patch.setenv("XTRAIN_HOME", str(calm.root))
        expected = results(run_here(recipe))
    home = Home.from_environment()
    shutil.copytree(calm.store / "autotune_plan", home.store / "autotune_plan")  # the pinned plan

    if under_daemon:
        with Up(bench.folder) as up:
            for victim in ["up", "daemon"] * (under_daemon // 2):
                hits[victim, "any"] += kill_under_daemon(up, victim, rng)
        assert hits.total() == under_daemon
    stages = STAGES if under_daemon else ["token_shards", "checkpoint", "serving_bundle"]
    for turn, stage in enumerate(stages, 1):
        tries = 0
        while hits.total() < under_daemon + in_commands * turn // len(stages):
            tries += 1
            assert tries <= 20 + 10 * in_commands // len(stages), f"no kill finds {stage} at work"
            victim = ["worker", "run"][hits.total() % 2] if stage in IN_WORKERS else "run"
            if stage == "published_listing" and live():  # The last kill came too late.
                shutil.rmtree(home.releases)
            hits[victim, stage] += kill_in_command(home, stage, victim, rng)
            assert no_half_release(home)
            # A forced probe that ran to its end would have measured another plan.
            shutil.copytree(
                calm.store / "autotune_plan", home.store / "autotune_plan", dirs_exist_ok=True
            )
    print(dict(hits))

    assert xtrain("run", recipe).returncode == 0
    final = run_here(recipe)
    assert (built(final), live()) == ([], 1)
    assert results(final) == expected
    assert Attempts(home, "tiny").last(whole=True).ending == "unchanged"
    assert all(each.is_finished or each.status.value in ("QUEUED", "STARTING") for each in runs())
    for lock in home.root.rglob("*.lock"):
        with FileLock(lock, blocking=False):
            pass
    for child in set(psutil.Process().children(recursive=True)) - earlier:
        with suppress(psutil.NoSuchProcess):
            assert has_ended(child.pid) or "xtrain_dagster." not in " ".join(child.cmdline())
