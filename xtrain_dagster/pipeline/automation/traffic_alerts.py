"""The caretaker's look at the traffic: what has expired, what is being lost, and drift."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError, cause_of
from xtrain_dagster.base.files import write_atomically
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
            self._tell_once(home, file, note, loss.since.isoformat(), str(loss), log)

    def _tell_of_drift(self, home: Home, file: RecipeFile, log: Log) -> None:
        if not (live := Registry.of(home, file.name).snapshot().live):
            return
        drift = drift_of(home, file.name, live, kept_since(home, file.name, file.recipe.serve))
        for kind, measure in drift.measures.items():
            note = home.recipes / file.name / "told_drift" / f"{live.number}-{kind}"
            if measure.state == "drifted":
                text = f"the traffic of release {live.number} has drifted.\n{measure.text}"
                self._tell_once(home, file, note, kind, f"{text}\n{next_step(file.name)}", log)
            elif measure.has_recovered:
                self._told.pop(note, None)
                note.unlink(missing_ok=True)

    def _tell_once(
        self, home: Home, file: RecipeFile, note: Path, facts: str, text: str, log: Log
    ) -> None:
        with suppress(OSError):
            self._told.setdefault(note, note.read_text(encoding="utf-8", errors="replace"))
        if self._told.get(note) == facts:
            return
        self._told[note] = facts
        with suppress(OSError):
            write_atomically(note, facts)
        text = f"{file.name}: {text}"
        log(text)
        alert(home, file.recipe.automation, text, f"/asset-groups/{file.name}", log)
