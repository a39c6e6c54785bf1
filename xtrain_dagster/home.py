"""Where xtrain keeps its state and looks for recipes."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(_folder("XTRAIN_HOME", ".xtrain"))

    @property
    def store(self) -> Path:
        return self.root / "store"

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    @property
    def dagster(self) -> Path:
        return self.root / "dagster"

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def recipes(self) -> Path:
        """What is remembered about each recipe between runs. Losing it loses no result."""
        return self.root / "recipes"

    def last_key(self, recipe: str, stage: str) -> Path:
        """Lets `xtrain plan` say what has changed since, and keeps the entry from `xtrain gc`."""
        return self.recipes / recipe / f"{stage}.key"

    @property
    def studies(self) -> Path:
        """Each scaling study's ledger: its submissions, their losses and its budget."""
        return self.root / "studies"

    @property
    def ui_address(self) -> Path:
        return self.root / "ui_address"


def recipes_folder() -> Path:
    return _folder("XTRAIN_RECIPES", "recipes")


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
