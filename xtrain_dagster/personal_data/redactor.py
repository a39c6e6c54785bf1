"""Putting typed placeholders in the place of personal data."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from xtrain_dagster.personal_data.addresses import find_emails
from xtrain_dagster.personal_data.redaction import Redaction

VERSION = 1
"""Raise it when a text would now be redacted otherwise. It enters the keys of what is redacted."""


class Redactor:
    """Redacting twice changes nothing more. Threads may share one."""

    def __init__(self, redaction: Redaction) -> None:
        self.redaction = redaction

    def text(self, text: str, counts: Counter[str] | None = None) -> str:
        """`counts` is raised by one for each value, under its kind."""
        spans = [*find_emails(text)] if "email" in self.redaction.kinds else []
        for start, end in reversed(spans):
            text = f"{text[:start]}[EMAIL]{text[end:]}"
            if counts is not None:
                counts["email"] += 1
        return text

    def turn(self, turn: Mapping[str, Any], counts: Counter[str] | None = None) -> dict[str, Any]:
        """A row's turn or one of OpenAI's, with its parts, reasoning and calls. JSON stays JSON."""
        content = turn.get("content")
        return {**turn, "content": self.text(content, counts)} if content else {**turn}
