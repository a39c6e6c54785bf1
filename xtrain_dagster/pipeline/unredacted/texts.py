"""Reports and notes as they are with placeholders for the personal data that they quote."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from xtrain_dagster.inference.probes import PROBES, Probes
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.erasure.texts import FREE_TEXT, Eraser
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.redacted import redacted_tests

QUOTING = {*FREE_TEXT, "after", "answer", "before", "label", "prompt", "reference", "system_prompt"}
"""The other fields hold hashes and xtrain's own words, which could pass for a key or a name."""


@dataclass(frozen=True, kw_only=True)
class ValueEraser(Eraser):
    redactor: Redactor

    def from_test(self, accepted: Accepted) -> Accepted:
        return redacted_tests(accepted, self.redactor)

    def from_file(self, path: Path) -> bytes | None:
        text = path.read_text("utf-8", errors="replace")
        try:
            if path.name == ACCEPTED:
                return super().from_file(path)
            if path.name == PROBES:
                return self._from_probes(Probes.read(path))
            if path.suffix == ".json":
                new = self._redacted(fields := json.loads(text))
                return None if new == fields else f"{json.dumps(new, indent=2)}\n".encode()
        except ValueError:  # A damaged record is text like any other.
            pass
        lines = "\n".join(self.redactor.texts(text.split("\n")))
        return None if lines == text else lines.encode()

    def _from_probes(self, probes: Probes) -> bytes | None:
        """A server is checked against these, so one goes whole."""
        kept = tuple(
            each
            for each in probes.items
            if self.redactor.turns([*each.messages, *each.tools]) == [*each.messages, *each.tools]
            and self.redactor.text(each.answer) == each.answer
        )
        new = probes.model_copy(update={"items": kept})
        return None if new == probes else new.as_text().encode()

    def _redacted(self, value: JsonValue, name: str = "") -> JsonValue:
        if isinstance(value, dict):
            if name == "spellings":  # By label.
                return self.redactor.value(value)
            return {key: self._redacted(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [self._redacted(each, name) for each in value]
        return self.redactor.text(value) if isinstance(value, str) and name in QUOTING else value
