"""SHA-256 of values and files: the only hashes that keys and identities are made of."""

import hashlib
import json
from pathlib import Path


def hash_value(value: object) -> str:
    """Hash JSON-able data, whatever the order of its keys."""
    return hash_text(json.dumps(value, sort_keys=True, separators=(",", ":")))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
