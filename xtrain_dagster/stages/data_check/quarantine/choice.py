"""Chooses what to set aside, so that the run can go on with the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.findings import Finding
from xtrain_dagster.stages.data.arrow_files import numbers
from xtrain_dagster.stages.data.exclude_file import ROW_ID
from xtrain_dagster.stages.data.quarantine.record import Cause, SetAside
from xtrain_dagster.stages.data.quarantine_rows import Mask
from xtrain_dagster.stages.data.refusals import MIN_TRAINING_ROWS
from xtrain_dagster.stages.data.sources.pinned import SourcePins
from xtrain_dagster.stages.data_check.quarantine.candidates import Candidate, Chooser
from xtrain_dagster.stages.data_check.quarantine.stages import ChoiceJob, Chosen
from xtrain_dagster.stages.data_check.quarantine.unreadable import (
    invalid_rows,
    renamed_columns,
    unreadable_files,
)
from xtrain_dagster.store.entry import Output

Choice = tuple[Candidate, Mask, str]
"""A file, its records that are to go, and why."""


def build(job: ChoiceJob, reporter: Reporter) -> Output:
    chooser, pins = Chooser(job, reporter), job.pins
    entries: list[SetAside] = []
    cause: Cause = "finding" if pins.findings else "invalid"
    if pins.findings:
        candidates = chooser.candidates(pins.sources)
        choices = [*_named_by_findings(candidates, pins.findings, reporter)]
    elif pins.error:
        candidates = chooser.candidates(pins.sources)
        choices = [*_named_by_error(candidates, pins.error)]
    else:
        entries, candidates = unreadable_files(chooser, pins.sources)
        choices, allowed = [], job.recipe.data.max_invalid_fraction
        for source in (each for each in pins.sources.sources if not each.is_feedback):
            its = [each for each in candidates if each.file.source.field == source.field]
            choices += invalid_rows(its, allowed)
            if pins.sources.generate:
                entries += renamed_columns(chooser, its)
    entries = [each for each in entries if _has_rest(each.source, candidates, [])]
    for candidate, rows, text in choices:
        if _leaves_enough(candidate, candidates, choices, pins.sources):
            entries.append(chooser.rows(candidate, rows, cause, text))
    return Output(identity="", metrics=Chosen(entries=(*entries,)).as_json())


def _named_by_findings(
    candidates: Sequence[Candidate], findings: Sequence[Finding], reporter: Reporter
) -> Iterator[Choice]:
    for each in candidates:
        if not (its := [finding for finding in findings if each.name in finding.files]):
            continue
        rows = each.new
        if all(finding.lines for finding in its):
            lines = [line for finding in its for line in finding.lines]
            rows = rows & np.isin(numbers(each.file.table, "line"), lines)
        if rows.any():
            for finding in its:  # The record quotes no row, and the next check will not either.
                reporter.log("\n  ".join([finding.text, *finding.rows]))
            yield each, rows, " ".join(dict.fromkeys(finding.text for finding in its))


def _named_by_error(candidates: Sequence[Candidate], error: str) -> Iterator[Choice]:
    """Only the file with most of the rows that it names, since a few bad rows are allowed."""
    ids = pa.array(ROW_ID.findall(error), pa.string())
    named = [
        np.asarray(pc.is_in(each.file.table["id"], ids, skip_nulls=True), bool) & each.new
        for each in candidates
    ]
    counts = Counter({n: int(rows.sum()) for n, rows in enumerate(named)})
    for n, _ in (+counts).most_common(1):
        worst = candidates[n]
        yield (
            worst,
            named[n] if worst.file.source.is_feedback else worst.new,
            " ".join(error.split()),
        )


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
    going = {each.name: rows for each, rows, _ in choices}
    return sum(int((each.usable & ~going.get(each.name, each.out)).sum()) for each in candidates)
