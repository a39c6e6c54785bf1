"""Where xtrain keeps its state and looks for recipes."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.files import write_atomically

_IGNORED = "# xtrain keeps its signing key and your rows here.\n"
_PRIVATE_PARTS = (
    "keys",
    "store",
    "releases",
    "dagster",
    "logs",
    "jobs",
    "datasets",
    "sweeps",
    "excluded",
    "outbox",
    "traffic",
    "names-models",
)


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(_folder("XTRAIN_HOME", ".xtrain"))

    def make_private(self) -> None:
        """Create it closed to other users and ignored by git. Call it before writing there.

        It acts once, so a user may open the home afterwards. A home that cannot be written is
        reported by whatever writes next, and one on a full disk must still reach `xtrain gc`.
        """
        ignore = self.root / ".gitignore"
        with suppress(OSError):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            before = ignore.read_bytes() if ignore.exists() else b""
            if _IGNORED.encode() in before:
                return
            if self._holds_other_work():
                folders = [self.root / name for name in _PRIVATE_PARTS]
                patterns = "".join(f"/{name}/\n" for name in _PRIVATE_PARTS)
            else:
                folders, patterns = [self.root], "*\n"
            for folder in folders:
                folder.mkdir(mode=0o700, exist_ok=True)
                with suppress(PermissionError):  # A mounted volume may belong to root.
                    folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~0o077)
            gap = b"\n" if before else b""
            write_atomically(ignore, before + gap + (_IGNORED + patterns).encode())

    def _holds_other_work(self) -> bool:
        """As with XTRAIN_HOME=. Only xtrain's own folders are then closed and ignored."""
        user = Path(os.path.expanduser("~"))
        is_a_project = (self.root / ".git").exists() or recipes_folder() == self.recipes
        return is_a_project or user.is_relative_to(self.root)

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

    def path_note(self, recipe: str) -> Path:
        """Holds the path of a recipe that was run from outside the recipes folder."""
        return self.recipes / recipe / "path"

    def noted_path(self, recipe: str) -> Path | None:
        note = self.path_note(recipe)
        return Path(note.read_text(encoding="utf-8")) if note.exists() else None

    def path_notes(self) -> list[Path]:
        return sorted(self.recipes.glob("*/path"))

    @property
    def traffic(self) -> Path:
        """Each recipe's captured requests and its feedback. Feedback has no other copy."""
        return self.root / "traffic"

    @property
    def names_models(self) -> Path:
        """Copies of the models in folders that releases find names with."""
        return self.root / "names-models"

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
