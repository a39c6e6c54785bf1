import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress

import dagster as dg
import pytest

from tests.product import MORE, XTRAIN, built, gated_recipe, run_here, xtrain_json
from tests.tiny import write_jsonl
from xtrain_dagster import run
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.resources.launcher import InProcessLauncher

QUICK = {"train.schedule.max_steps": 2}


def disk_use(*folders):
    sizes = {}
    for path in (path for folder in folders for path in files_under(folder)):
        with suppress(FileNotFoundError):  # SQLite's journals come and go.
            stat = path.stat()
            sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


def releases_of(bench, count, changes=None, name="tiny"):
    for seed in range(count):
        built(run_here(bench.recipe(QUICK | {"meta.seed": seed} | (changes or {}), name)))


def with_weights(name="tiny"):
    tensors = (Home.from_environment().releases / name).glob("0*/model/*.safetensors")
    return sorted(int(path.parts[-3]) for path in tensors)


def test_gc_frees_what_it_says_and_keeps_what_is_needed(bench, capsys):
    releases_of(bench, 2)
    built(run_here(bench.recipe(QUICK | {"model.name": "release:tiny"}, name="child")))
    for seed in (2, 3, 4):
        built(run_here(bench.recipe(QUICK | {"meta.seed": seed})))
    home = Home.from_environment()
    before = disk_use(home.store, home.releases)
    _, planned = xtrain_json(capsys, "gc", "--keep", 1, "--dry-run")
    assert disk_use(home.store, home.releases) == before
    _, done = xtrain_json(capsys, "gc", "--keep", 1)
    assert (done["paths"], done["releases"]) == (planned["paths"], {"tiny": [3]})
    assert before - disk_use(home.store, home.releases) == pytest.approx(done["bytes"], abs=100)
    assert done["bytes"] > 300_000
    assert with_weights() == [1, 2, 4, 5], "champion, the child's base, live's reference, live"
    assert (home.releases / "tiny" / "0003" / "receipt.json").exists()
    assert built(run_here("tiny")) == []

    code, refused = xtrain_json(capsys, "rollback", "tiny", "--to", 3)
    assert (code, "removed to free space" in refused["error"]) == (2, True)
    built(run_here(bench.recipe(QUICK | {"meta.seed": 2})))
    assert xtrain_json(capsys, "rollback", "tiny", "--to", 3)[0] == 0, "the run gave them back"


def test_retention_bounds_the_store_and_dagsters_history(bench):
    home, retention = Home.from_environment(), {"automation.retention": {"releases": 1, "days": 0}}
    releases_of(bench, 5, retention)
    assert with_weights() == [1, 4, 5]
    assert len([*(home.store / "checkpoint").iterdir()]) == 3
    with open_instance(home) as instance:
        assert instance.get_runs_count() == 1
        assert instance.get_latest_materialization_event(dg.AssetKey(["tiny", "checkpoint"]))
    assert len([*(home.dagster / "history" / "runs").glob("*-*.db")]) == 1


def test_gc_keeps_the_state_of_training_that_was_cut_short(bench):
    class Cut(InProcessLauncher):
        def run(self, context, work, reporter):
            if work.name == "checkpoint":
                work.job.invocation.store.state_folder(work.job.key).mkdir(parents=True)
                raise TimeoutError
            return super().run(context, work, reporter)

    home = Home.from_environment()
    run(bench.recipe(), resources={"launcher": Cut()})
    (home.store / "state" / "abandoned").mkdir()
    time.sleep(0.02)
    collect_garbage(home, {}, 0, dry_run=False)
    (kept,) = (home.store / "state").iterdir()
    assert kept.name != "abandoned"


@pytest.mark.faults
def test_two_runs_and_a_gc_at_once_damage_nothing_and_share_the_work(released):
    write_jsonl(released.data / "more.jsonl", MORE)
    home, over = Home.from_environment(), threading.Event()
    recipes = [
        gated_recipe(released, {"eval.regression.release_threshold_pct": -30}, n) for n in "ab"
    ]

    def sweep_on():
        while not over.wait(0.3):
            collect_garbage(home, {"a": 1, "b": 1, "tiny": 1}, 0, dry_run=False)

    sweeper = threading.Thread(target=sweep_on)
    sweeper.start()
    try:
        runs = [
            subprocess.Popen(
                [*XTRAIN, "run", path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            for path in recipes
        ]
        printed = [each.communicate()[0] for each in runs]
        assert sweeper.is_alive()
    finally:
        over.set()
        sweeper.join()
    assert [each.returncode for each in runs] == [0, 0], printed
    for stage in ("source_rows", "dataset_shards", "token_shards", "checkpoint", "eval_report"):
        assert "".join(printed).count(f"{stage}: built in") == 1, printed
    assert [built(run_here(path)) for path in recipes] == [[], []]


def test_damaged_entries_are_built_again_and_the_release_is_mended(released):
    shutil.rmtree(released.folder / "home")  # A copied home has no hard links left to damage.
    recipe = released.recipe(QUICK)
    first = run_here(recipe).stages
    victims = [
        next(first["source_rows"].path.glob("*.arrow")),
        first["checkpoint"].path / "adapter" / "adapter_model.safetensors",
        first["published_listing"].path / "model" / "model.safetensors",
    ]
    right = [path.read_bytes() for path in victims]
    for path in victims:
        with path.open("r+b") as file:
            file.seek(-900, os.SEEK_END)
            file.write(b"damage")
    second = run_here(recipe)
    assert built(second) == ["source_rows", "checkpoint"]
    assert "was damaged" in second.stages["checkpoint"].notices[0]
    assert "got back model/model.safetensors" in second.stages["published_listing"].notices[0]
    assert [path.read_bytes() for path in victims] == right
