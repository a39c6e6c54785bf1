"""What is redacted: the same for a recipe's rows and for its release's prompts."""

from importlib.metadata import version
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.redact import KINDS, PersonalKind

VERSION = 1
"""Raise it when a text would now be redacted otherwise. It enters the keys of what is redacted."""
NAME = "name"
PLACEHOLDERS: dict[str, str] = {kind: f"[{kind.upper()}]" for kind in (*KINDS, NAME)}
VALIDATORS = {
    "email": "email-validator",
    "phone": "phonenumbers",
    **dict.fromkeys(("card", "iban", "ssn"), "python-stdnum"),
}


class NamesModel(Record):
    """It holds no path. A model from a folder is copied into the home, under its identity."""

    identity: str
    hub_id: str | None = None
    commit: str | None = None

    def copy_in(self, home: Home) -> Path:
        return home.names_models / self.identity


class Redaction(Record):
    kinds: tuple[PersonalKind, ...]
    names: NamesModel | None = None
    """The model that finds people's names, if they are replaced."""


def redaction_identity(redaction: Redaction) -> JsonValue:
    """All that decides what becomes of a text, for a key."""
    packages = sorted({VALIDATORS[kind] for kind in redaction.kinds if kind in VALIDATORS})
    return {
        "version": VERSION,
        "kinds": [*sorted(redaction.kinds)],
        "names": redaction.names.identity if redaction.names else None,
        "validators": {package: version(package) for package in packages},
    }
