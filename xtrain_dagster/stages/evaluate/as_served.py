"""Asking a release that redacts otherwise than the recipe does today."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.releases.erasures import erasure_files
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.releases.released import served_answering
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError, read_accepted
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.eval_sets.redacted import redacted_items
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.data.redacting.counts import kinds_of


@dataclass
class AsServed:
    release: Reference
    invocation: Invocation

    @cached_property
    def redactor(self) -> Redactor | None:
        redaction = served_answering(self.release.folder).redaction
        if redaction == self.invocation.redaction:
            return self.invocation.redactor
        return Redactor(redaction, self.invocation.home) if redaction else None

    @property
    def differs(self) -> bool:
        return self.redactor is not self.invocation.redactor

    @property
    def dropped_placeholders(self) -> list[str]:
        """Those that the release puts in, and the recipe no longer does."""
        own = kinds_of(self.redactor.redaction if self.redactor else None)
        return [PLACEHOLDERS[k] for k in own if k not in kinds_of(self.invocation.redaction)]

    def asked(self, test: TestSet) -> TestSet:
        """With the values that its own test still has, and without those that it never gets.

        A candidate that needs what redaction takes away is then seen to be worse.
        """
        if not self.differs or test.task.source == "harness":
            return test
        items = [*test.items]
        if today := self.invocation.redactor:
            redacted = redacted_items(items, today)
            items = [
                self._kept.get(r.content, item) for item, r in zip(items, redacted, strict=True)
            ]
        if self.redactor:
            items = redacted_items(items, self.redactor)
        return test.with_items(
            item.model_copy(update={"messages": asked.messages, "tools": asked.tools})
            for item, asked in zip(test.items, items, strict=True)
        )

    def require_values(self) -> None:
        """Raises MissingEvidenceError for a live release whose test was purged of what it reads.

        It would score less than it does when served, and a worse candidate would pass.
        """
        release = self.release
        if release.role != "live" or release.new_test_reason or not erasure_files(release.folder):
            return
        own = kinds_of(self.redactor.redaction if self.redactor else None)
        lost = [PLACEHOLDERS[k] for k in kinds_of(self.invocation.redaction) if k not in own]
        asked = json.dumps([(each.messages, each.tools) for each in self._items if each.unredacted])
        if any(placeholder in asked for placeholder in lost):
            raise MissingEvidenceError(
                "it is served with personal data, which was purged from its test. Roll back to a "
                "release that redacts, or compare both without the values, with --accept-test"
            )

    @cached_property
    def _items(self) -> list[Item]:
        with suppress(MissingEvidenceError):  # The gate refuses for that.
            tests = read_accepted(self.release, self.invocation.store).tests
            return [item for test in tests for item in test.items]
        return []

    @cached_property
    def _kept(self) -> dict[str, Item]:
        """The items of its own test, by what today's redaction leaves of each."""
        items = self._items
        assert self.invocation.redactor, "only then is it used"
        redacted = redacted_items(items, self.invocation.redactor)
        return {new.content: old for new, old in zip(redacted, items, strict=True)}
