import shutil
from dataclasses import replace

import pytest

from tests.releases.rig import GATE, TENSORS, add, candidate
from xtrain_dagster.base.errors import GateRefusedError, StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
from xtrain_dagster.releases.decision import Candidate, Override, decide
from xtrain_dagster.releases.history import Packaging, already_judged
from xtrain_dagster.releases.manner import CalibratedOn, Manner
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Judgement
from xtrain_dagster.store.store import Store


@pytest.fixture
def registry():
    return Registry(Home.from_environment().releases / "support")


def roll_back(registry, number=None):
    return registry.roll_back(number, Store(Home.from_environment().store)).number


def test_numbers_only_grow_and_the_live_link_follows(registry):
    assert [add(registry).number for _ in range(3)] == [1, 2, 3]
    assert roll_back(registry) == 2
    assert (registry.root / "live").resolve() == registry.folder(2)
    assert add(registry).number == 4
    assert roll_back(registry) == 2, "release 3 was rolled back"


def test_a_release_is_refused_if_another_went_live_since_the_run_began(registry):
    frozen = registry.snapshot().state
    add(registry)
    with pytest.raises(StageError, match="Release 1 went live during this run"):
        add(registry, candidate("other", None), expected=frozen)
    assert registry.snapshot().state.latest == 1


def test_a_folder_that_the_state_never_counted_is_no_release(registry):
    add(registry)
    registry.folder(2).mkdir()
    (registry.folder(2) / "half").touch()
    assert len(registry.snapshot().releases) == 1
    assert add(registry).number == 2
    assert not (registry.folder(2) / "half").exists()


def test_the_champion_is_the_last_clear_winner_that_was_not_rolled_back(registry):
    add(registry), add(registry)
    assert registry.snapshot().champion.number == 1
    add(registry, beats_champion=True), add(registry)
    assert registry.snapshot().champion.number == 3
    roll_back(registry, 2)
    assert registry.snapshot().champion.number == 1


def test_a_new_test_starts_the_champion_again_until_that_release_is_rolled_back(registry):
    add(registry), add(registry)
    registry.accept_test(2, b"{}", "new labels")
    assert registry.snapshot().champion.number == 2
    roll_back(registry)
    assert registry.snapshot().champion.number == 1


def test_a_rollback_with_nowhere_to_go_changes_nothing(registry):
    add(registry)
    for number in (None, 7):
        with pytest.raises(UsageError, match="has no release"):
            roll_back(registry, number)
    assert registry.live_number() == 1


@pytest.mark.parametrize("harm", [lambda path: path.write_text("weig"), lambda path: path.unlink()])
def test_a_rollback_to_weights_that_are_cut_short_or_gone_is_refused(registry, harm):
    add(registry), add(registry)
    harm(registry.folder(1) / TENSORS)
    with pytest.raises(GateRefusedError, match=r"release 1 is damaged: .*model.safetensors"):
        roll_back(registry)
    assert registry.live_number() == 2


@pytest.mark.parametrize(
    "content", [None, "", '{"format": 1}', '{"format": 1, "latest": 1, "live": 1}']
)
def test_a_state_that_is_lost_or_old_stops_all_until_the_live_release_is_named(registry, content):
    add(registry), add(registry), roll_back(registry), add(registry)
    state = registry.root / "state.json"
    state.unlink() if content is None else state.write_text(content)
    swept = collect_garbage(Home.from_environment(), {"support": 1}, 0, dry_run=False)
    assert swept.paths == ()
    assert "xtrain rollback support --to 3" in swept.notices[0]
    for action in (lambda: add(registry), lambda: roll_back(registry)):
        with pytest.raises(StageError, match="xtrain rollback support --to 3"):
            action()
    assert roll_back(registry, 3) == 3
    snapshot = registry.snapshot()
    assert (len(snapshot.releases), snapshot.state.rolled_back) == (3, (2,))


def test_a_state_from_before_a_rollback_does_not_undo_it(registry):
    add(registry), add(registry)
    backup = (registry.root / "state.json").read_bytes()
    roll_back(registry)
    (registry.root / "state.json").write_bytes(backup)
    with pytest.raises(StageError, match="xtrain rollback support --to 1"):
        registry.mend_link()
    assert (registry.root / "live").resolve() == registry.folder(1)


def test_a_champion_whose_folder_is_gone_keeps_the_live_release(registry):
    add(registry)
    compared = Judgement(question="q", references={"live": 1, "champion": 1})
    add(registry, judgements={GATE: compared})
    shutil.rmtree(registry.folder(1))
    with pytest.raises(GateRefusedError, match="release 1, the champion, is gone"):
        add(registry)
    registry.accept_test(2, b"{}", "it is lost for good")
    assert add(registry).number == 3


def test_a_live_release_whose_folder_is_gone_can_be_left_by_name(registry):
    add(registry), add(registry)
    shutil.rmtree(registry.folder(2))
    assert roll_back(registry, 1) == 1
    assert add(registry).number == 3, "a number is never given twice"


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (candidate("new", 3, "fail"), "refused these weights"),
        (candidate("new", 1), "has not compared these weights with release 3"),
        (candidate("new", None), "has not compared"),
        (candidate("new", 3, "ungated"), "no task judged these weights"),
        (candidate("weights 2", 3, bundle="new"), "release 2, which was rolled back"),
        (candidate("new", 3, data_objection="It looks wrong."), "It looks wrong"),
        (candidate("new", 3, "fail", override=Override("why", {"another"})), "refused these"),
        (candidate("new", 1, override=Override("why", {"new-against-1"})), "has not compared"),
    ],
)
def test_the_registry_itself_refuses(registry, asked, words):
    add(registry), add(registry), roll_back(registry), add(registry)
    with pytest.raises(GateRefusedError, match=words):
        add(registry, asked)
    assert registry.live_number() == 3


def test_weights_that_no_gate_has_seen_are_refused_even_as_a_first_release(registry):
    for gates in ((), candidate("other", None).gates):
        asked = Candidate("support", "new", gates, served=("new", "bundle"))
        with pytest.raises(GateRefusedError, match="no gate has judged"):
            registry.add(asked, registry.snapshot().state, fill=None)


@pytest.mark.parametrize(
    ("question", "packaging", "stands"),
    [
        ("new", "port 8000", None),
        ("q3", "port 8000", 3),
        ("q3", "port 9000", 3),
        ("q1", "port 8000", 1),
        ("q1", "port 9000", None),
    ],
    ids=["new weights", "a rerun", "live repackaged", "an old rerun", "old repackaged"],
)
def test_only_weights_that_could_go_live_face_todays_releases(
    registry, question, packaging, stands
):
    add(registry), add(registry), add(registry)
    unquantized = Packaging(packaging, gates_off=frozenset({"quantized_weights"}))
    found = already_judged(registry.snapshot(), GATE, question, unquantized)
    assert (found and found.number) == stands


def held(labels, items):
    return Manner(Answering(labels=tuple(labels)), CalibratedOn(items=items))


@pytest.mark.parametrize(
    ("weights", "undone", "manner", "allowed"),
    [
        ("weights 1", held("abc", "old"), held("abc", "old"), False),
        ("weights 1", held("abc", "old"), held("abc", "grown"), False),
        ("quantized", held("abc", "old"), held("abc", "old"), False),
        ("weights 1", held("ab", "grown"), held("ab", "grown"), False),
        ("weights 1", None, held("abc", "old"), False),
        ("weights 1", held("ab", "grown"), held("ab", "mended"), True),
        ("weights 1", held("abc", "old"), held("abd", "old"), True),
        ("weights 1", held("ab", "old"), held("ab", "old"), True),
    ],
)
def test_the_live_weights_may_not_answer_as_a_rolled_back_release_did(
    registry, weights, undone, manner, allowed
):
    add(registry), add(registry, candidate("weights 1", 1, bundle="second")), roll_back(registry)
    manners = {1: held("ab", "old"), 2: undone}
    asked = candidate(weights, 1, bundle="third", manner=manner, earlier_manners=manners)
    assert decide(replace(asked, checkpoint="weights 1"), registry.snapshot()).allowed == allowed
