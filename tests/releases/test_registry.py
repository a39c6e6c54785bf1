from datetime import UTC, datetime

import pytest

from xtrain_dagster.errors import StageError, UsageError
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.publish.references import Packaging, references_for
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Judgement, Release, Training


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "support")


def add(registry, expected=None, references=None, **fields):
    def fill(folder, number):
        return Release(
            recipe="support",
            number=number,
            created_at=datetime.now(UTC),
            weights=f"weights {number}",
            bundle="bundle",
            checkpoint=f"checkpoint {number}",
            base_model=Weights(name="base", identity="base"),
            training=Training(question="q", recipe="r"),
            entries={},
            packaging="port 8000",
            judgements={"gate": Judgement(question=f"q{number}", references=references or {})},
            verdict="pass",
            scores={},
            **fields,
        )

    return registry.add(expected or registry.snapshot().state, fill)


def test_numbers_only_grow_and_the_live_link_follows(registry):
    assert [add(registry).number for _ in range(3)] == [1, 2, 3]
    assert registry.roll_back(None).number == 2
    assert (registry.root / "live").resolve() == registry.folder(2)
    assert add(registry).number == 4
    assert registry.roll_back(None).number == 2, "release 3 was rolled back"


def test_a_release_is_refused_if_another_went_live_since_the_run_began(registry):
    frozen = registry.snapshot().state
    add(registry)
    with pytest.raises(StageError, match="Release 1 went live during this run"):
        add(registry, expected=frozen)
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
    registry.roll_back(2)
    assert registry.snapshot().champion.number == 1


def test_a_rollback_with_nowhere_to_go_changes_nothing(registry):
    add(registry)
    for number in (None, 7):
        with pytest.raises(UsageError, match="has no release"):
            registry.roll_back(number)
    assert registry.live_number() == 1


@pytest.mark.parametrize(
    ("question", "packaging", "expected"),
    [
        ("new", "port 8000", {"live": 3, "champion": 1}),
        ("q3", "port 8000", {"live": 2, "champion": 1}),
        ("q3", "port 9000", {"live": 2, "champion": 1}),
        ("q1", "port 8000", {}),
        ("q1", "port 9000", {"live": 3, "champion": 1}),
    ],
    ids=["new weights", "a rerun", "live repackaged", "an old rerun", "old repackaged"],
)
def test_only_weights_that_could_go_live_face_todays_releases(
    registry, question, packaging, expected
):
    add(registry)
    add(registry, references={"live": 1, "champion": 1})
    add(registry, references={"live": 2, "champion": 1})
    found = references_for(registry.snapshot(), "gate", question, Packaging(packaging, False))
    assert {role: release.number for role, release in found.items()} == expected
