import os
import shutil
import subprocess

import pytest

from tests.product import built, run_here, xtrain_json
from tests.releases.rig import add
from xtrain_dagster import run
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.resources.launcher import InProcessLauncher


def mounted(folder):
    folder.mkdir(parents=True)
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def small_disk(bench):
    yield from mounted(bench.folder / "home" / "store")


@pytest.fixture
def small_home(bench):
    yield from mounted(bench.folder / "home")


def fill(disk, leaving):
    with (disk / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - leaving)


@pytest.mark.parametrize("stage", ["token_shards", "checkpoint", "merged_weights"])
def test_a_disk_that_fills_is_named_and_what_was_finished_is_kept(bench, small_disk, stage):
    class Filling(InProcessLauncher):
        def run(self, context, work, reporter):
            if work.name == stage:
                fill(small_disk, 8192)
            return super().run(context, work, reporter)

    recipe = bench.recipe({"train.schedule.max_steps": 2})
    failed = run(recipe, resources={"launcher": Filling()})
    assert (failed.exit_code, failed.error[:17]) == (1, "The disk is full.")
    (small_disk / "filler").unlink()
    finished = {name for name, each in failed.stages.items() if each.status == "built"}
    assert "dataset_shards" in finished
    assert not finished & set(built(run_here(recipe)))


def test_a_run_that_cannot_fit_stops_before_it_reads(bench, small_disk, capsys):
    fill(small_disk, 100_000)
    outcome = run_here(bench.recipe())
    assert outcome.error.startswith("This run needs at least")
    assert not (small_disk / "source_rows").exists()
    assert xtrain_json(capsys, "doctor", "tiny")[0] == 2


def test_gc_frees_a_disk_that_has_no_byte_left(small_home, capsys):
    registry = Registry(small_home / "releases" / "support")
    for _ in range(5):
        add(registry)
    fill(small_home, 0)
    code, swept = xtrain_json(capsys, "gc", "--keep", 1)
    assert (code, swept["releases"], swept["notices"]) == (0, {"support": [2, 3]}, [])
    assert registry.snapshot().state.pruned == (2, 3)
    assert shutil.disk_usage(small_home).free > 0


@pytest.mark.parametrize("moment", ["before the run", "token_shards", "after token_shards"])
def test_a_run_whose_history_has_no_room_ends_in_one_plain_message(
    bench, small_home, capfd, moment
):
    class Filling(InProcessLauncher):
        def run(self, context, work, reporter):
            if moment == work.name:
                fill(small_home, 0)
            output = super().run(context, work, reporter)
            if moment == f"after {work.name}":
                fill(small_home, 0)
            return output

    recipe = bench.recipe({"train.schedule.max_steps": 2})
    if moment == "before the run":
        fill(small_home, 0)
        error = xtrain_json(capfd, "run", recipe)[1]["error"]
    else:
        error = run(recipe, resources={"launcher": Filling()}).error
    assert error.startswith("The disk is full.")
    assert "Traceback" not in capfd.readouterr().err
    (small_home / "filler").unlink()
    built(run_here(recipe, to="token_shards"))
