"""Which refusals an operator has answered: by an override, or by accepting data or a test."""

from collections.abc import Sequence

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.releases.decision import Objection, Override
from xtrain_dagster.releases.findings import FINDINGS, Finding, Findings, objection_to
from xtrain_dagster.releases.floods import Floods
from xtrain_dagster.releases.history import Snapshot
from xtrain_dagster.releases.refusals import Refusals
from xtrain_dagster.store.entry import Entry

ACCEPTING = "accept_data"
ONLY_THESE = "That accepts these findings only. What is set aside stays out."


class Consent:
    """What an operator has agreed to in this run.

    The launchpad remembers its last entries. One that comes from there counts only for what a run
    without it has refused, or it would also accept whatever comes next.
    """

    def __init__(self, invocation: Invocation, history: Snapshot) -> None:
        self.invocation, self.history = invocation, history
        self.refusals = Refusals(invocation.home, invocation.file.name)
        self.floods = Floods(invocation.home, invocation.file.name)
        self.earlier = self.refusals.noted()
        self.only_what_was_seen = invocation.remembered
        """So too while something is set aside: that is what the operator is answering."""
        self.has_set_aside = False

    @property
    def override(self) -> Override | None:
        reason = self.invocation.override_reason
        is_spent = any(each.override_reason == reason for each in self.history.releases)
        if reason is None or (self.invocation.remembered and is_spent):
            return None
        return Override(reason, self._refused_without(reason))

    @property
    def new_test_reason(self) -> str | None:
        reason = self.invocation.accept_test
        is_spent = any(each.reason == reason for each in self.history.state.new_tests.values())
        return None if self.invocation.remembered and is_spent else reason

    def note(self, objection: Objection) -> None:
        if objection.id:
            self.refusals.note(objection.id, self.invocation.override_reason or "")

    def answer_findings(self, check: Entry) -> None:
        """Accept them if this run may, and note the others as refused."""
        found = self.open_findings(check)
        refused = [each for each in found if not self.takes(each)]
        self.accept([each for each in found if each not in refused])
        for each in refused:
            self.note_refused(each.id)
        if not (self.invocation.remembered and self.invocation.accept_data):
            self.floods.note(refused)

    def accept(self, findings: Sequence[Finding]) -> None:
        self.refusals.accept_data(each.id for each in findings)
        self.floods.accept(findings)

    def takes(self, finding: Finding) -> bool:
        """Files change when an operator changes them, but feedback comes unasked."""
        takes_all = self.invocation.accept_data and not self.only_what_was_seen
        return (takes_all and not finding.disputed) or self.accepts_finding(finding)

    def accepts_finding(self, finding: Finding) -> bool:
        """Whether this run accepts it, as one that an earlier run has shown."""
        if finding.disputed:
            return self.invocation.accept_data and self.floods.was_seen(finding)
        return self.accepts(finding.id)

    def accepts(self, data: str) -> bool:
        """The same, by the id of a finding or of what is set aside."""
        return self.invocation.accept_data and data in self._refused_without(ACCEPTING)

    def note_refused(self, data: str) -> None:
        self.refusals.note(data, ACCEPTING if self.invocation.accept_data else "")

    def data_objection(self, check: Entry) -> str | None:
        findings = self.open_findings(check)
        if not findings:
            return None
        objection = objection_to(findings, self.invocation.file.name)
        return f"{objection}\n{ONLY_THESE}" if self.has_set_aside else objection

    def open_findings(self, check: Entry) -> list[Finding]:
        accepted = self.refusals.accepted_data()
        found = Findings.read(check.path / FINDINGS).findings
        return [f for f in found if f.id not in accepted and not self.floods.is_accepted(f)]

    def _refused_without(self, entry: str) -> frozenset[str]:
        if not self.invocation.remembered:
            return frozenset(self.earlier)
        return frozenset(name for name, given in self.earlier.items() if given != entry)
