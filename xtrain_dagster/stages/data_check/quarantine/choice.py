"""Chooses what to set aside, so that the run can go on with the rest."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.findings import Finding
from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.quarantine.record import SetAside
from xtrain_dagster.stages.data.refusals import MIN_TRAINING_ROWS
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data_check.quarantine.candidates import Candidate, Choice, Chooser
from xtrain_dagster.stages.data_check.quarantine.stages import ChoiceJob, Chosen, Suspicions
from xtrain_dagster.stages.data_check.quarantine.unreadable import (
    broken_answers,
    invalid_rows,
    renamed_columns,
    unreadable_files,
)
from xtrain_dagster.store.entry import Output


def build(job: ChoiceJob, reporter: Reporter) -> Output:
    chooser, pins, sources = Chooser(job, reporter), job.pins, job.pins.sources
    entries, candidates, choices = _suspects(chooser, pins, sources)
    capped = {c.file.source.field for c, *_ in choices if c.file.source.spec.max_samples}
    if capped - sources.quarantine.unsampled:  # A sample shows only some of the rows at fault.
        whole = {"unsampled": capped | sources.quarantine.unsampled}
        sources = sources.model_copy(
            update={"quarantine": sources.quarantine.model_copy(update=whole)}
        )
        entries, candidates, choices = _suspects(chooser, pins, sources)
    entries = [each for each in entries if _has_rest(each.source, candidates, [])]
    for choice in choices:
        going = [choice] if pins.worst_only else choices
        if not _leaves_enough(choice.candidate, candidates, going, sources):
            continue
        if entry := chooser.rows(choice, candidates):
            entries.append(entry)
            for each in pins.findings:  # The record quotes no row, nor will the next check.
                if choice.candidate.name in each.files:
                    reporter.log("\n  ".join([each.text, *each.rows]))
            if pins.worst_only:
                break
    return Output(identity="", metrics=Chosen(entries=(*entries,)).as_json())


def _suspects(
    chooser: Chooser, pins: Suspicions, sources: SourcePins
) -> tuple[list[SetAside], list[Candidate], list[Choice]]:
    """The files that give nothing; the others; and their rows that could go, the worst first."""
    if pins.findings or pins.error:
        candidates = chooser.candidates(sources)
        named = _named_by_findings(candidates, pins.findings)
        return [], candidates, [*named, *_refused(candidates, pins.refused, pins.error)]
    entries, candidates = unreadable_files(chooser, sources)
    choices: list[Choice] = []
    for source in (each for each in sources.sources if not each.is_feedback):
        its = [each for each in candidates if each.file.source.field == source.field]
        found = [*invalid_rows(its, chooser.invocation.recipe.data.max_invalid_fraction)]
        named_already = {each.candidate.name for each in found}
        choices += [*found, *broken_answers([c for c in its if c.name not in named_already])]
        if sources.generate:
            entries += renamed_columns(chooser, its)
    return entries, candidates, choices


def _named_by_findings(
    candidates: Sequence[Candidate], findings: Sequence[Finding]
) -> Iterator[Choice]:
    """The check names the worst file first."""
    by_name = {each.name: each for each in candidates}
    for name in dict.fromkeys(n for each in findings for n in each.files if n in by_name):
        each, its = by_name[name], [finding for finding in findings if name in finding.files]
        rows = each.new
        if all(finding.lines for finding in its):
            lines = [line for finding in its for line in finding.lines]
            rows = each.with_copies(np.isin(numbers(each.file.table, "line"), lines))
        if rows.any():
            yield Choice(each, rows, "finding", " ".join(dict.fromkeys(f.text for f in its)))


def _refused(candidates: Sequence[Candidate], ids: Sequence[str], error: str) -> Iterator[Choice]:
    refused = pa.array(ids, pa.string())
    named = [
        (each, np.asarray(pc.is_in(each.file.table["id"], refused), bool) & each.new)
        for each in (candidates if ids else ())
    ]
    for each, rows in sorted(named, key=lambda pair: -pair[1].sum()):
        if rows.any():
            going = rows if each.file.source.is_feedback else each.new
            yield Choice(each, going, "refused", " ".join(error.split()))


def _leaves_enough(
    chosen: Candidate, candidates: Sequence[Candidate], choices: Sequence[Choice], pins: SourcePins
) -> bool:
    """If not, the fault itself is the better thing to stop at."""
    source = chosen.file.source
    if not chosen.file.source.is_feedback and not _has_rest(source.field, candidates, choices):
        return False
    own = [each for each in candidates if each.file.source.role == "own"]
    least = 1 if pins.generate == "questions" else MIN_TRAINING_ROWS  # A passage gives several.
    return source.role != "own" or _rest(own, choices) >= least


def _has_rest(field: str, candidates: Sequence[Candidate], choices: Sequence[Choice]) -> bool:
    return _rest([each for each in candidates if each.file.source.field == field], choices) > 0


def _rest(candidates: Sequence[Candidate], choices: Sequence[Choice]) -> int:
    """The usable rows that stay."""
    going = {each.candidate.name: each.rows for each in choices}
    return sum(int((each.usable & ~going.get(each.name, each.out)).sum()) for each in candidates)
