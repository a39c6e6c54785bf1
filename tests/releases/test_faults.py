"""Each file operation fails in turn, by a kill and by a full disk. Nothing finished is lost."""

import pytest

from tests.bench import Transcript
from tests.faults import each_fault
from tests.product import GATED
from tests.releases.rig import GATE, TENSORS, add
from tests.stages.train.rig import checkpoint_job
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.stage import Job, Silence, run_build
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.publish.stages import PUBLISHED_LISTING
from xtrain_dagster.stages.receipt.keys import trusted_keys
from xtrain_dagster.stages.receipt.verify import verify_folder
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.entry import Ingredients, Output
from xtrain_dagster.store.store import Store

pytestmark = [pytest.mark.faults, pytest.mark.parametrize("kind", ["kill", "full disk"])]

ONE = Ingredients(version=1)


@pytest.fixture
def home(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # A fork has none of its parent's other threads.
    home = Home.from_environment()
    home.root.mkdir(exist_ok=True)
    return home


def writing(text):
    def build(out):
        for name in ("a", "b"):
            (out / name).write_text(text)
        return Output(identity=text)

    return build


def whole_live(registry, store):
    """The live release's number, once it and whatever the link leads to are seen to be whole."""
    snapshot = registry.snapshot()
    linked = snapshot.numbered(int((registry.root / "live").resolve().name))
    for release in (snapshot.live, linked):
        assert damage_of(registry.folder(release.number), release, SERVED, store) is None
    return snapshot.live.number


def test_a_checkpoint_is_trained_once(kind, home, bench):
    """The faults begin with the last step's end. Only one in the very next write costs steps."""
    job = checkpoint_job(bench, {"train.schedule.max_steps": 2, "train.method.r": 2})
    store, state = job.invocation.store, job.invocation.store.state_folder(ONE.key)

    def obtain(reporter, kind="checkpoint"):
        def build(out):
            own = Job(job.invocation, job.pins, job.inputs, ONE.key, out)
            return run_build(CHECKPOINT.build, own, reporter)

        return store.obtain(kind, ONE, build)

    def train(fault):
        class Arming(Silence):
            def progress(self, done, total, note=""):
                fault.is_armed |= done == total == 2

        obtain(Arming())

    right, repeated = obtain(Silence(), "reference").identity, []
    for _ in each_fault(kind, home.root, train, armed=False):
        said = Transcript()
        assert obtain(said).identity == right
        assert not state.exists()
        repeated.append(any(total == 2 and done for done, total, _ in said.steps))
    # That write is an open, an fsync and a rename, after the telemetry's last lines.
    assert repeated == sorted(repeated, reverse=True)
    assert sum(repeated) <= 5 < len(repeated) - 10, repeated


def test_a_forced_rebuild_leaves_the_old_entry_or_the_new(kind, home):
    store, seen = Store(home.store), set()
    store.obtain("stage", ONE, writing("old"))

    def force(_):
        store.obtain("stage", ONE, writing("new"), force=True)

    for _ in each_fault(kind, home.root, force):
        entry = store.get("stage", ONE.key)
        assert [(entry.path / name).read_text() for name in "ab"] == [entry.identity] * 2
        seen.add(entry.identity)
        assert store.obtain("stage", ONE, writing("next"), force=True).identity == "next"
    assert seen == {"old", "new"}


def test_a_release_is_made_whole_or_not_at_all(kind, released, home):
    registry, port = Registry(home.releases / "tiny"), {"serve.port": 9001}

    invocation, seen = released.invocation(GATED | port), set()
    released.build("receipt", GATED | port)
    frozen = Run(invocation, [PUBLISHED_LISTING.name])

    def publish(run):
        def execute(stage, job):
            raise AssertionError(f"{stage.name} is built again")

        return run.materialize(PUBLISHED_LISTING.name, execute).output.metrics["release"]

    for _ in each_fault(kind, home.root, lambda _: publish(frozen)):
        seen.add(whole_live(registry, invocation.store))
        assert publish(Run(invocation, [PUBLISHED_LISTING.name])) == 2
        assert (registry.root / "live").resolve() == registry.folder(2)
        assert verify_folder(registry.folder(2), trusted_keys(home)).differences == ()
    assert seen == {1, 2}


def test_a_rollback_happens_or_does_not(kind, home):
    registry, store, seen = Registry(home.releases / "support"), Store(home.store), set()
    add(registry), add(registry)
    for _ in each_fault(kind, home.root, lambda _: registry.roll_back(None, store)):
        seen.add(live := whole_live(registry, store))
        assert registry.snapshot().state.rolled_back == {1: (2,), 2: ()}[live]
        assert add(registry).number == whole_live(registry, store) == 3
    assert seen == {1, 2}


def test_gc_takes_nothing_that_is_needed_and_the_next_one_finishes(kind, home):
    registry, store, keys = Registry(home.releases / "support"), Store(home.store), {}
    for number in range(1, 6):
        ingredients = Ingredients(version=number)
        keys[number] = store.obtain(GATE, ingredients, writing(str(number))).manifest.key
        add(registry, entries={GATE: keys[number]})

    def collect(_=None):
        collect_garbage(home, {"support": 1}, 0, dry_run=False)

    def left():
        weights = [n for n in keys if (registry.folder(n) / TENSORS).exists()]
        assert not [key for key in keys.values() if store.is_damaged(GATE, key)]
        return weights, [n for n, key in keys.items() if store.get(GATE, key)]

    for _ in each_fault(kind, home.root, collect):
        assert whole_live(registry, store) == 5
        assert all({1, 4, 5} <= set(each) for each in left())
        if kind == "full disk":
            assert left() == ([1, 4, 5], [1, 4, 5]), "it frees all the same"
        collect()
        assert left() == ([1, 4, 5], [1, 4, 5])
        assert registry.snapshot().state.pruned == (2, 3)
        assert not list((home.store / "trash").glob("*"))
        assert add(registry).number == 6
