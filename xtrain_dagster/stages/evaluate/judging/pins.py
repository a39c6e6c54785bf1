"""The recipe's judge as it stood when the run began."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.evaluation import JUDGED
from xtrain_dagster.stages.asking.pins import PinnedModel, pin_asked
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.redacting.errors import redacted_errors
from xtrain_dagster.stages.evaluate.judging.prompt import PROMPT_VERSION

if TYPE_CHECKING:
    from xtrain_dagster.stages.evaluate.judging.people import PersonsVerdict

JUDGE_FIELD = "eval.judge"


class JudgePin(Record):
    model: PinnedModel
    verdicts: Path | None = None
    verdicts_sha256: str | None = None
    excluded: tuple[str, ...] = ()
    """The entries of `data.exclude`, which reach the keys through `eval_items`."""

    def content(self) -> dict[str, JsonValue]:
        return {
            "the judge": self.model.identity,
            "the judge's prompt": PROMPT_VERSION,
            "people's verdicts": self.verdicts_sha256,
        }

    def people(self, invocation: Invocation, *, to_send: bool = True) -> "list[PersonsVerdict]":
        """Only those `to_send` are redacted, which may take a model."""
        from xtrain_dagster.stages.data.excluded_hashes import Exclusions
        from xtrain_dagster.stages.evaluate.judging.people import read_verdicts  # It loads pyarrow.

        if self.verdicts is None:
            return []
        exclusions = Exclusions.of(invocation.home, invocation.file.name, self.excluded)
        with redacted_errors(redactor := invocation.redactor):
            verdicts = read_verdicts(self.verdicts, exclusions, redactor if to_send else None)
        if self.verdicts_sha256 not in (None, hash_file(self.verdicts)):
            raise TransientError(f"{self.verdicts} changed during the run. Run it again.")
        return verdicts


def pin_judge(invocation: Invocation) -> JudgePin | None:
    if (spec := invocation.recipe.eval.judge) is None:
        return None
    path = spec.verdicts and invocation.file.resolve(spec.verdicts)
    pin = JudgePin(model=pin_asked(invocation, spec, JUDGE_FIELD), verdicts=path)
    if path is None:
        return pin
    judged = [suite.name for suite in invocation.recipe.eval.suites if suite.metric == JUDGED]
    # A bad row is refused before anything is paid for.
    for each in pin.people(invocation, to_send=False):
        if each.suite and each.suite not in judged:
            raise UsageError(
                f"{JUDGE_FIELD}.verdicts: {each.attempt.id}: its suite, {each.suite[:40]!r}, is "
                f"not among the judged ones: {', '.join(judged)}. Mend or remove this row."
            )
    digest, excluded = invocation.store.digests([path])[0], sorted(read_exclusions(invocation.file))
    return pin.model_copy(update={"verdicts_sha256": digest, "excluded": tuple(excluded)})
