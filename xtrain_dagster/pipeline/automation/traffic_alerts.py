"""The caretaker's look at the traffic: what has expired, what is being lost, and drift."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError, cause_of
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_text
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.alerts import Log, alert
from xtrain_dagster.pipeline.drift.drift import drift_of, next_step
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.traffic.expiry import expire_unattended, kept_since
from xtrain_dagster.traffic.losses import recent_loss

EVERY_SECONDS = 60


class TrafficWatch:
    def __init__(self) -> None:
        self._next_look = 0.0
        self._told: dict[Path, str] = {}
        """On a full disk no note can be written, and that is just when captures are lost."""

    def look(self, home: Home, catalog: Sequence[RecipeFile], log: Log) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + EVERY_SECONDS
        files = []
        for each in (each for each in catalog if (home.traffic / each.name).is_dir()):
            with suppress(XtrainError):  # Its days may have been raised since it was loaded.
                files.append(load_recipe(each.path))
        expire_unattended(home, files, log)
        for file in files:
            try:
                self._tell_of_losses(home, file, log)
                self._tell_of_drift(home, file, log)
            except (XtrainError, OSError) as error:
                log(f"The traffic of {file.name} cannot be read: {cause_of(error)}.")

    def _tell_of_losses(self, home: Home, file: RecipeFile, log: Log) -> None:
        if loss := recent_loss(home, file.name):
            note = home.recipes / file.name / "told_lost_captures"
            if self._note(note, loss.since.isoformat()):
                _tell(home, file, str(loss), log)

    def _tell_of_drift(self, home: Home, file: RecipeFile, log: Log) -> None:
        if not (live := Registry.of(home, file.name).snapshot().live):
            return
        drift = drift_of(home, file.name, live, kept_since(home, file.name, file.recipe.serve))
        for kind, measure in drift.measures.items():
            folder = home.recipes / file.name / "told_drift" / kind
            own = folder / f"release-{drift.release}"
            if measure.state == "drifted":
                # Feedback moves no expected share, so each new release would tell the same.
                labels = (folder / f"label-{hash_text(each.label)[:16]}" for each in measure.moved)
                are_new = [self._note(note, kind) for note in (own, *labels)]
                if all(are_new[:2]):
                    text = f"the traffic of release {drift.release} has drifted.\n{measure.text}"
                    _tell(home, file, f"{text}\n{next_step(file.name, kind)}", log)
            elif measure.has_recovered:
                for note in {*folder.glob("*"), *self._told}:
                    if note == own or (note.name.startswith("label-") and note.parent == folder):
                        self._told.pop(note, None)
                        note.unlink(missing_ok=True)

    def _note(self, note: Path, facts: str) -> bool:
        """False if it held these facts already."""
        with suppress(OSError):
            self._told.setdefault(note, note.read_text(encoding="utf-8", errors="replace"))
        if self._told.get(note) == facts:
            return False
        self._told[note] = facts
        with suppress(OSError):
            write_atomically(note, facts)
        return True


def _tell(home: Home, file: RecipeFile, text: str, log: Log) -> None:
    text = f"{file.name}: {text}"
    log(text)
    alert(home, file.recipe.automation, text, f"/asset-groups/{file.name}", log)
