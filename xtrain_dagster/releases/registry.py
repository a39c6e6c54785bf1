"""One recipe's releases on disk. Nothing else moves `live`, and this asks `decide` first."""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.errors import (
    GateRefusedError,
    StageError,
    TransientError,
    UsageError,
    is_disk_full,
)
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.locks import is_held
from xtrain_dagster.models.weights import Weights, weights_in
from xtrain_dagster.recipe.train import WarmStart
from xtrain_dagster.releases.damage import SERVED, damage_of
from xtrain_dagster.releases.decision import Candidate, Existing, decide
from xtrain_dagster.releases.history import NewTest, Snapshot, State
from xtrain_dagster.releases.listings import read_listings
from xtrain_dagster.releases.manner import manner_of
from xtrain_dagster.releases.release import (
    LISTING,
    TENSORS,
    TRAINED_ROWS,
    Parent,
    Reference,
    Release,
    Role,
)
from xtrain_dagster.releases.state_file import (
    LostStateError,
    finish_link,
    folder_name,
    folder_numbers,
    linked_number,
    live_number,
    read_state,
    write_state,
)
from xtrain_dagster.store.store import Store

SCRATCH = ".scratch"
HOLDS = ".served"
"""Each server locks a file here, named for its release. A kill frees the lock too."""


@dataclass(frozen=True)
class Registry:
    root: Path

    @classmethod
    def of(cls, home: Home, recipe: str) -> "Registry":
        return cls(home.releases / recipe)

    def folder(self, number: int) -> Path:
        return self.root / folder_name(number)

    def snapshot(self) -> Snapshot:
        """For whatever compares with the live release or builds on it, and so needs it."""
        snapshot, recipe = self.inspect(), self.root.name
        if (live := snapshot.state.live) and not snapshot.live:
            problem = self.problems(snapshot)[live]
            raise LostStateError(
                f"Release {live} is live, and cannot be read. {problem} Or choose another: "
                f"xtrain rollback {recipe} --to NUMBER"
            )
        return snapshot

    def inspect(self) -> Snapshot:
        """Whichever releases are damaged, the live one included."""
        return read_listings(self.root, read_state(self.root))

    def problems(self, snapshot: Snapshot) -> dict[int, str]:
        """What is wrong with each release that cannot be read. Only the live one must exist."""
        found = {number: each.problem for number, each in snapshot.damaged.items()}
        if (live := snapshot.state.live) and not snapshot.live:
            found.setdefault(live, f"{self.folder(live)} is gone. Restore it from a backup.")
        return found

    def rebuilt(self) -> Snapshot:
        """From the releases alone. Those between one and the release it replaced were undone."""
        latest = max([*folder_numbers(self.root), linked_number(self.root, "live") or 0])
        found = read_listings(self.root, State(latest=latest))
        releases = found.releases
        line = [*releases[-1:]]
        while line and (before := [r for r in releases if r.number == line[-1].replaced]):
            line += before
        undone = [n for new, old in pairwise(line) for n in range(old.number + 1, new.number)]
        pruned = [
            each.number
            for each in releases
            if not any(path.suffix in TENSORS for path in self.folder(each.number).glob("model/*"))
        ]
        state = State(
            latest=latest, live=latest or None, rolled_back=tuple(undone), pruned=tuple(pruned)
        )
        return found.model_copy(update={"state": state})

    def usable(self, number: int | None = None) -> Release:
        """The release of that number, by default the live one, if it still has its weights."""
        recipe = self.root.name
        snapshot = self.snapshot() if number is None else self.inspect()
        release = snapshot.live if number is None else snapshot.numbered(number)
        if number in snapshot.damaged:
            raise StageError(snapshot.damaged[number].problem)
        if release is None:
            missing = f"yet. Make one with: xtrain run {recipe}" if number is None else f"{number}."
            raise UsageError(f"{recipe} has no release {missing}")
        self.require_weights(snapshot, release)
        return release

    def live_number(self) -> int | None:
        """For a server that asks often and must stay up: None also if the state is unreadable."""
        return live_number(self.root)

    def reference(self, role: Role, release: Release, state: State, store: Store) -> Reference:
        """A release to compare with. Damaged weights score badly, and would let any model pass."""
        folder, name = self.folder(release.number), f"release {release.number}"
        new_test = state.new_tests.get(release.number)
        test = self._test_file(new_test.digest) if new_test else release.test_in(folder)
        kept = [TRAINED_ROWS, *([] if new_test else [release.test_name])]
        damage = damage_of(folder, release, [*SERVED, *kept], store)
        if new_test and test and not (test.is_file() and hash_file(test) == new_test.digest):
            damage = damage or f"{test} is missing or has changed"
        return Reference(
            role=role,
            release=release,
            weights=weights_in(folder, name, release.weights, release.base_model),
            folder=folder,
            test=test,
            test_digest=new_test.digest if new_test else release.test_digest,
            new_test_reason=new_test.reason if new_test else None,
            damage=damage,
        )

    def checkpoint(self, release: Release, name: str) -> Weights:
        folder = self.folder(release.number) / "checkpoint"
        return weights_in(folder, name, release.checkpoint, release.base_model)

    def parent(self, release: Release, settings: WarmStart) -> Parent:
        weights = self.checkpoint(release, f"release {release.number}")
        rows = self.folder(release.number) / TRAINED_ROWS
        return Parent(release=release.number, weights=weights, trained_rows=rows, settings=settings)

    def add(
        self, candidate: Candidate, expected: State, fill: Callable[[Path, int], Release]
    ) -> Release:
        """Make a release with `fill(folder, number)` and put it live, in one step or not at all."""
        assert candidate.served is not None, "the weights and the bundle are made"
        with self._lock():
            snapshot = self.snapshot()
            state = snapshot.state
            if state.live != expected.live:
                raise TransientError(
                    f"Release {state.live} went live during this run, and the gate has not "
                    "compared the candidate with it. Run the recipe again."
                )
            if objection := decide(candidate, snapshot).objection:
                raise GateRefusedError(objection.text)
            if not state.latest:  # From now on, a release without a state means a lost state.
                write_state(self.root, state)
            number, scratch = state.latest + 1, self.root / SCRATCH
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            release = fill(scratch, number)
            release.write(scratch / LISTING)
            if self.folder(number).exists():
                # Left by a run that was killed before the state counted it.
                self.folder(number).rename(self.root / f".uncounted-{release.created_at:%s%f}")
            scratch.rename(self.folder(number))
            self._update(state, latest=number, live=number)
        return release

    def amend(self, number: int, change: Callable[[Release], Release]) -> None:
        with self._lock():
            path, scratch = self.folder(number) / LISTING, self.root / ".listing"
            # Written outside the release, where a kill could leave a file that no receipt names.
            change(Release.read(path)).write(scratch)
            scratch.replace(path)

    def roll_back(self, number: int | None, store: Store) -> Release:
        """Make `number` live, by default the last sound one that stands before the live release.

        Given a number, it also mends a registry whose state is lost.
        """
        with self._lock():
            try:
                snapshot = self.inspect()
            except LostStateError:
                if number is None:
                    raise
                snapshot = self.rebuilt()
            state = snapshot.state
            if state.live is None:
                raise UsageError(f"{self.root.name} has no release yet.")
            choices = self.earlier_models(snapshot) if number is None else [number]
            if not choices:
                raise UsageError(
                    f"{self.root.name} has no release before {state.live} to go back to."
                )
            target = self._first_sound(choices, snapshot, store)
            undone = {*state.rolled_back, *range(target.number + 1, state.live + 1)}
            rolled_back = tuple(sorted(undone - {target.number}))
            self._update(state, live=target.number, rolled_back=rolled_back)
        return target

    def earlier_models(self, snapshot: Snapshot) -> list[int]:
        """Going back to the live model under another calibration would change no answer."""
        live, earlier = snapshot.live, list(snapshot.before_live)
        if live is None or (now := manner_of(self.folder(live.number))) is None:
            return earlier

        def is_recalibrated(number: int) -> bool:
            release, was = snapshot.numbered(number), manner_of(self.folder(number))
            if release is None or was is None or release.weights != live.weights:
                return False
            return was.answering == now.answering and was.calibrated_on != now.calibrated_on

        return [number for number in earlier if not is_recalibrated(number)] or earlier

    def accept_test(self, number: int, test: bytes, reason: str) -> None:
        """Candidates are compared with this release on `test`, and no longer on its own."""
        new = NewTest(digest=hashlib.sha256(test).hexdigest(), reason=reason)
        with self._lock():
            state = self.snapshot().state
            write_atomically(self._test_file(new.digest), test)
            self._update(state, new_tests={**state.new_tests, number: new})

    def require_weights(self, snapshot: Snapshot, release: Release) -> None:
        if not snapshot.has_weights(release):
            raise UsageError(
                f"The weights of release {release.number} were removed to free space. Its "
                f"receipt and reports are in {self.folder(release.number)}."
            )

    def hold(self, number: int) -> FileLock:
        """Keep a release's weights from `prune` until this lock is released or its process ends."""
        with self._lock():
            with suppress(LostStateError):  # Then nothing is pruned.
                if number in read_state(self.root).pruned:
                    raise UsageError(f"The weights of release {number} were removed to free space.")
            path = self.root / HOLDS / f"{number}-{uuid.uuid4().hex}.lock"
            lock = FileLock(path, thread_local=False)
            lock.acquire()
            return lock

    def held(self) -> set[int]:
        paths = (self.root / HOLDS).glob("*.lock")
        return {int(path.name.partition("-")[0]) for path in paths if is_held(FileLock(path))}

    def prune(
        self,
        choose: Callable[[Snapshot], set[int]],
        make_room: Callable[[set[int]], None] = lambda _: None,
    ) -> None:
        """Mark releases as having no weights. The choice is made where no rollback can cross it.

        On a full disk, `make_room` is to remove the chosen ones' weights before they are marked.
        """
        with self._lock():
            snapshot = self.snapshot()
            chosen = choose(snapshot) - self.held()
            for path in (self.root / HOLDS).glob("*.lock"):
                if not is_held(FileLock(path)):  # Nor is it about to be: that takes our lock.
                    path.unlink(missing_ok=True)
            try:
                self._set_pruned(snapshot.state, {*snapshot.state.pruned, *chosen})
            except OSError as error:
                if not is_disk_full(error):
                    raise
                make_room(chosen)
                self._set_pruned(snapshot.state, {*snapshot.state.pruned, *chosen})

    def mark_restored(self, number: int) -> None:
        with self._lock():
            state = self.snapshot().state
            self._set_pruned(state, set(state.pruned) - {number})

    def mend_link(self) -> None:
        """A run may have been killed between writing the state and moving the link."""
        with self._lock():
            finish_link(self.root, self.snapshot().state)

    def _first_sound(self, numbers: list[int], snapshot: Snapshot, store: Store) -> Release:
        reasons = []
        for number in numbers:
            if damaged := snapshot.damaged.get(number):
                reasons.append(f"{damaged.problem} Or choose another release with --to.")
                continue
            if (release := snapshot.numbered(number)) is None:
                raise UsageError(f"{self.root.name} has no release {number}.")
            self.require_weights(snapshot, release)
            damage = damage_of(self.folder(number), release, SERVED, store)
            if not (objection := decide(Existing(release, "rollback", damage), snapshot).objection):
                return release
            reasons.append(
                f"{objection.text}. Restore it from a backup, or choose another release with --to."
            )
        raise GateRefusedError(f"Nothing was rolled back, because {reasons[0]}")

    def _test_file(self, digest: str) -> Path:
        return self.root / "accepted_tests" / f"{digest}.json"

    def _set_pruned(self, state: State, numbers: set[int]) -> None:
        if numbers != set(state.pruned):
            self._update(state, pruned=tuple(sorted(numbers)))

    def _update(self, state: State, **changes: object) -> None:
        write_state(self.root, state.model_copy(update=changes))

    def _lock(self) -> FileLock:
        return FileLock(self.root / ".lock")
