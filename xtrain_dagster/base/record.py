"""The base of every value that crosses a process boundary or is stored."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Stored(Record):
    """A record kept as a JSON file that carries its format version."""

    FORMAT: ClassVar[int] = 1

    def as_stored(self) -> dict[str, Any]:
        return {"format": self.FORMAT, **json.loads(self.model_dump_json())}

    def as_text(self) -> str:
        return json.dumps(self.as_stored(), indent=2) + "\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.as_text())

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises OSError or ValueError for a missing or damaged file."""
        fields = json.loads(path.read_bytes())
        version = fields.pop("format", None) if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError(f"{path} has no format version")
        if version > cls.FORMAT:
            raise UsageError(
                f"{path} has format {version}, and this xtrain reads up to {cls.FORMAT}. "
                "Upgrade xtrain."
            )
        return cls.model_validate(fields)
