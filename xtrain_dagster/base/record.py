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
        return {"format": self.FORMAT, **json.loads(self.model_dump_json(by_alias=True))}

    def as_text(self) -> str:
        return json.dumps(self.as_stored(), indent=2) + "\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.as_text())

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises OSError or ValueError for a missing or damaged file."""
        return cls.from_stored(json.loads(path.read_bytes()), path)

    @classmethod
    def from_stored(cls, fields: Any, source: object) -> Self:
        """Raises ValueError. `source` names it in errors."""
        version = fields.get("format") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError(f"{source} has no format version")
        require_format(version, cls.FORMAT, source)
        return cls.model_validate({name: fields[name] for name in fields if name != "format"})


def require_format(version: int, newest: int, source: object) -> None:
    if version > newest:
        raise UsageError(
            f"{source} has format {version}, and this xtrain reads up to {newest}. Upgrade xtrain."
        )
