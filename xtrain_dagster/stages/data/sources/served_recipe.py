"""Whose feedback a source reads, whether that recipe gathers any, and whether its log is whole."""

from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.base.record import Stored
from xtrain_dagster.recipe.catalog import name_of, recipe_paths
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.traffic.feedback import FeedbackLog

NOTE = "feedback_read.json"


class LastRead(Stored):
    """By it, a log that has vanished or been begun anew is told from one that has just grown."""

    number: int
    id: str
    at: float


@dataclass(frozen=True)
class Served:
    home: Home
    name: str
    until: int | None = None
    """The last entry to read, if not the newest."""

    @classmethod
    def named(cls, spec: Source, own: str, home: Home) -> "Served":
        name, _, until = (spec.feedback_of or own).partition("@")
        return cls(home, name_of(Path(name)), int(until) if until else None)

    @property
    def log(self) -> FeedbackLog:
        return FeedbackLog(self.home, self.name)

    def last(self) -> int:
        """The last entry's number. Raises where the log has lost what a run has read."""
        last, read = self.log.last(), None
        with suppress(OSError, ValueError):
            read = LastRead.read(self._note)
        if read and (last < read.number or read != self._entry(read.number)):
            raise StageError(
                f"{self.log.database.path} no longer has the {read.number:,} entries that were "
                f"read from it. Restore it from a backup; or, to go on without them, delete "
                f"{self._note}."
            )
        if (self.until or 0) > last:
            raise UsageError(f"feedback_of: {self.name} has only {last:,} entries of feedback.")
        return last if self.until is None else self.until

    def note_read(self, last: int) -> None:
        if last and self.until is None:
            with suppress(OSError):  # What writes next reports a full disk.
                self._entry(last).write(self._note)

    @property
    def _note(self) -> Path:
        return self.home.recipes / self.name / NOTE

    def _entry(self, number: int) -> LastRead:
        (entry,) = self.log.logged(number - 1, number)
        return LastRead(number=number, id=entry.id, at=entry.at)


def served_of(spec: Source, field: str, file: RecipeFile, home: Home) -> Served:
    """`field` is the source's. Refuses a name that no recipe has."""
    served = Served.named(spec, file.name, home)
    if served.name == file.name or (home.traffic / served.name).is_dir():
        return served
    if served.name not in (known := _paths(file, home)):
        alike = get_close_matches(served.name, known, 1)
        hint = f"Did you mean {alike[0]}?" if alike else "Name the recipe that is served."
        raise UsageError(f"{field}.feedback_of: there is no recipe called {served.name}. {hint}")
    return served


def uncaptured_notice(served: Served, field: str, file: RecipeFile) -> list[str]:
    its = file if served.name == file.name else None
    if not its and (path := _paths(file, served.home).get(served.name)):
        with suppress(UsageError):  # Its own runs say what is wrong with it.
            its = load_recipe(path)
    if not its or its.recipe.serve.capture:
        return []
    return [
        f"{field} reads feedback, and {served.name} captures nothing, so its server takes none. "
        f"Set serve.capture: true in {its.path.name}, unless all feedback comes from xtrain review."
    ]


def _paths(file: RecipeFile, home: Home) -> dict[str, Path]:
    noted = (home.noted_path(note.parent.name) for note in home.path_notes())
    beside = (*recipe_paths(recipes_folder()), *recipe_paths(file.path.parent))
    return {name_of(path): path for path in (*filter(None, noted), *beside)}
