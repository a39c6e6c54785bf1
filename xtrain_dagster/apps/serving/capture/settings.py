"""Whether to capture, and what to redact, by the recipe as it is now."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError, as_expected
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.catalog import name_of
from xtrain_dagster.recipe.document import MAX_BYTES
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.recipe.recipe_path import recipe_path

SAVING_SECONDS = 0.1
"""An editor leaves the file empty or absent for a moment."""
RETRY_SECONDS = 60
ASKS_FOR_CAPTURE = re.compile(rb"""^[^#\n]*\bcapture["']?\s*:\s*(true|yes|on)\b""", re.I | re.M)
"""For a recipe that cannot be loaded. It decides only whether requests count as lost."""


@dataclass(frozen=True)
class Settings:
    file: RecipeFile | None = None
    """None if the recipe is gone or broken."""
    redaction: Redaction | None = None
    problem: XtrainError | None = None
    """Why it is not known what to redact. Nothing may be kept meanwhile."""

    @property
    def is_on(self) -> bool:
        return bool(self.file and self.file.recipe.serve.capture and not self.problem)

    @property
    def hindrance(self) -> str:
        """The problem, in words that name no local file."""
        return "the names model cannot be loaded" if self.file else "the recipe is gone or broken"


class RecipeWatch:
    def __init__(self, recipe: str, home: Home) -> None:
        """`recipe` is the command's argument."""
        self.home, self.name, self._argument = home, name_of(Path(recipe)), recipe
        self.is_wanted = False
        """Whether the recipe asked for capture when it could last be read, or seems to now."""
        self._lock = threading.Lock()
        self._settings: Settings | None = None
        self._content: bytes | None = None
        self._read_at = 0.0

    def current(self) -> Settings:
        """The same object until the recipe changes. It may load a model, so use a thread."""
        with self._lock:
            if (known := self._settings) is not None:
                is_due = known.problem and time.monotonic() > self._read_at + RETRY_SECONDS
                if self._file_content() == self._content and not is_due:
                    return known
                time.sleep(SAVING_SECONDS)
            self._content = self._file_content()
            self._settings, self._read_at = self._read(known), time.monotonic()
            return self._settings

    def _file_content(self) -> bytes | None:
        with suppress(OSError, ValueError):
            if path := recipe_path(self._argument, self.home):
                with path.open("rb") as file:
                    return file.read(MAX_BYTES + 1)
        return None

    def _read(self, known: Settings | None) -> Settings:
        file = None
        try:
            if not (path := recipe_path(self._argument, self.home)):
                return Settings(problem=XtrainError(f"The recipe {self.name} is gone."))
            file = load_recipe(path)
            self.is_wanted = file.recipe.serve.capture
            return Settings(file, self._redaction(file, known) if self.is_wanted else None)
        except Exception as error:  # No fault in it may end the serving.
            if not file and ASKS_FOR_CAPTURE.search(self._content or b""):
                self.is_wanted = True
            return Settings(file, problem=as_expected(error))

    def _redaction(self, file: RecipeFile, known: Settings | None) -> Redaction | None:
        is_known = known and known.file and known.file.recipe.data.redact == file.recipe.data.redact
        if is_known and known and known.redaction:  # Pinning may ask the Hub.
            return known.redaction
        if redaction := pin_redaction(file, self.home):
            Redactor(redaction, self.home).load()
        return redaction


def redactors_of(home: Home, *redactions: Redaction | None) -> list[Redactor]:
    return [Redactor(each, home) for each in dict.fromkeys(redactions) if each]
