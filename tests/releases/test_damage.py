"""One damaged release stops nothing but itself, and what is being served is spared."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from tests.bench import CPU
from tests.product import built, run_here, xtrain_json
from tests.releases.rig import GATE, TENSORS, add
from xtrain_dagster.apps.serving import model_server
from xtrain_dagster.base.errors import GateRefusedError, StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.releases import release_folder
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Judgement
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.store.entry import Ingredients, Output
from xtrain_dagster.store.store import Store

HARMS = pytest.mark.parametrize(
    "harm", [lambda path: path.write_text(""), lambda path: path.unlink()], ids=["empty", "missing"]
)


@pytest.fixture
def home():
    return Home.from_environment()


def releases(home, count, name="support"):
    registry = Registry(home.releases / name)
    for _ in range(count):
        add(registry)
    return registry


def with_weights(registry):
    return sorted(int(path.parts[-3]) for path in registry.root.glob(f"0*/{TENSORS}"))


@HARMS
def test_the_commands_go_on_past_an_old_damaged_listing(home, capsys, harm):
    registry = releases(home, 6)
    harm(registry.folder(5) / "listing.json")
    other = releases(home, 4, "other")
    code, listed = xtrain_json(capsys, "releases", "support")
    assert (code, [each["release"] for each in listed["releases"]]) == (0, [1, 2, 3, 4, 6])
    assert [each["release"] for each in listed["damaged"]] == [5]
    assert release_folder("support", None) == registry.folder(6)
    with pytest.raises(StageError, match=r"0005/listing\.json is"):
        release_folder("support", 5)
    assert xtrain_json(capsys, "rollback", "support", "--to", 5)[0] == 3
    assert xtrain_json(capsys, "rollback", "support")[1]["release"] == 4
    assert add(registry).number == 7
    code, swept = xtrain_json(capsys, "gc", "--keep", 1)
    assert (code, swept["releases"]) == (0, {"other": [2], "support": [2, 3, 6]})
    assert "Release 5 of support was left" in swept["notices"][0]
    assert (with_weights(registry), with_weights(other)) == ([1, 4, 5, 7], [1, 3, 4])


def test_a_rollback_passes_over_weights_that_are_damaged(home):
    registry = releases(home, 3)
    (registry.folder(2) / TENSORS).write_text("cut")
    assert registry.roll_back(None, Store(home.store)).number == 1


@HARMS
def test_a_damaged_live_release_keeps_new_weights_out_until_it_is_left(home, capsys, harm):
    registry = releases(home, 4)
    state = registry.snapshot().state
    harm(registry.folder(4) / "listing.json")
    with pytest.raises(StageError, match="Release 4 is live, and cannot be read"):
        add(registry, expected=state)
    assert collect_garbage(home, {"support": 1}, 0, dry_run=False).paths == ()
    assert release_folder("support", 3) == registry.folder(3)
    assert xtrain_json(capsys, "releases", "support")[1]["damaged"][0]["release"] == 4
    assert xtrain_json(capsys, "rollback", "support")[1]["release"] == 3
    assert add(registry).number == 5


@pytest.mark.parametrize("remembered", [{"champion": 1}, {}], ids=["named", "in doubt"])
def test_a_damaged_champion_keeps_new_weights_out(home, remembered):
    registry = releases(home, 1)
    add(registry, judgements={GATE: Judgement(question="q", references={"live": 1, **remembered})})
    (registry.folder(1) / "listing.json").write_text("")
    with pytest.raises(GateRefusedError, match="release 1, the champion, is damaged"):
        add(registry)
    registry.accept_test(2, b"{}", "it is lost for good")
    assert add(registry).number == 3


def test_a_lost_state_keeps_gc_off_that_recipe_alone(home):
    store, lost = Store(home.store), Registry(home.releases / "lost")
    entries = [
        store.obtain(GATE, Ingredients(version=n), lambda _: Output(identity="")) for n in range(5)
    ]
    for entry in entries[:4]:
        add(lost, entries={GATE: entry.manifest.key})
    other = releases(home, 4, "other")
    (lost.root / "state.json").unlink()
    collect_garbage(home, {"lost": 1, "other": 1}, 0, dry_run=False)
    assert (with_weights(lost), with_weights(other)) == ([1, 2, 3, 4], [1, 3, 4])
    assert [entry.path.exists() for entry in entries] == [True] * 4 + [False]


def test_a_real_release_that_is_damaged_keeps_its_entries_and_stays_rolled_back(released, capsys):
    home = Home.from_environment()
    registry, store = Registry(home.releases / "tiny"), Store(home.store)
    changes = {"train.optimizer.lr": 0.0051}
    built(run_here("tiny", overrides=changes))
    made_from = [home.store / kind / key for kind, key in registry.usable().entries.items()]
    registry.roll_back(None, store)
    (registry.folder(2) / "listing.json").write_text("")
    unneeded = store.obtain(GATE, Ingredients(version=0), lambda _: Output(identity=""))
    shutil.rmtree(home.recipes)
    assert xtrain_json(capsys, "gc", "--keep", 1)[0] == 0
    assert [path for path in (*made_from, unneeded.path) if not path.exists()] == [unneeded.path]
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0
    assert "release 2, which was rolled back" in run_here("tiny", overrides=changes).error


def test_gc_keeps_a_checkpoint_whose_run_was_killed_before_it_was_noted(home):
    entry = Store(home.store).obtain(
        "checkpoint", Ingredients(version=1), lambda _: Output(identity="")
    )
    (home.recipes / "tiny").mkdir(parents=True)
    (home.recipes / "tiny" / "checkpoint.begun").write_text(entry.manifest.key)
    assert collect_garbage(home, {}, 0, dry_run=False).paths == ()


def test_gc_spares_a_release_for_as_long_as_it_is_served(released, monkeypatch):
    home = Home.from_environment()
    registry, real = releases(home, 5), open_release(home.releases / "tiny" / "0001")
    served = type(real)(
        registry.usable(2),
        real.weights.model_copy(update={"folder": registry.folder(2) / "model"}),
        real.bundle,
        real.probes,
    )
    monkeypatch.setattr(
        model_server, "ServerProcess", lambda *_: SimpleNamespace(stop=lambda: None, url="")
    )
    running = model_server.start_server(served, CPU, home.logs, share_cards=False)
    assert collect_garbage(home, {"support": 1}, 0, dry_run=False).releases == {"support": [3]}
    asyncio.run(running.stop())
    assert collect_garbage(home, {"support": 1}, 0, dry_run=False).releases == {"support": [2]}
    with pytest.raises(UsageError, match="release 2 were removed"):
        model_server.start_server(served, CPU, home.logs, share_cards=False)
