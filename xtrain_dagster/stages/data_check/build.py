"""Builds `data_check`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from xtrain_dagster.base import markdown
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.findings import FINDINGS, Finding, Findings, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.redacted import read_redacted
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.metrics import SourceMetrics
from xtrain_dagster.stages.data.sample import draws, draws_of
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.watch import aged_out_files
from xtrain_dagster.stages.data.wording import answer_text, fingerprint
from xtrain_dagster.stages.data_check import labels, losses, written
from xtrain_dagster.stages.data_check.askable import require_askable, unaskable_accepted
from xtrain_dagster.stages.data_check.asking import disputed_rows
from xtrain_dagster.stages.data_check.feedback.findings import check_feedback
from xtrain_dagster.stages.data_check.reasoning import require_room_to_reason
from xtrain_dagster.stages.data_check.redacted import as_redacted_today
from xtrain_dagster.stages.data_check.rows import Before, Mask, Today, is_changed
from xtrain_dagster.stages.data_check.stages import CheckJob, CheckMetrics
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.store.entry import PAGE, Output

FILES_SHOWN = 5


def build(job: CheckJob, reporter: Reporter) -> Output:
    today, data, invocation = Today(job.inputs), job.recipe.data, job.invocation
    findings, before, accepted, new = list[Finding](), None, Accepted(), list[str]()
    exclusions = Exclusions.of(invocation.home, invocation.file.name, job.pins.items.excluded)
    for live in job.references:
        if live.damage:
            text = (
                f"Nothing can be compared with {live.weights.name}: {live.damage}. Restore it, or "
                f"make a sound release live: xtrain rollback {invocation.file.name}"
            )
            findings.append(finding(["damaged", live.release.receipt], text))
            continue
        before = Before.of(live, invocation.store, job.inputs.source_rows)
        before = as_redacted_today(before, today, live, invocation)
        with suppress(MissingEvidenceError):  # The gate refuses for that. The rest still serves.
            accepted = read_redacted(live, invocation).without(exclusions)
    scorer = Scorer(job, reporter)
    require_askable(scorer)
    if data.answer_schema is not None:
        require_room_to_reason(today, scorer.asker(job.pins.base))
    findings += unaskable_accepted(scorer, accepted)
    findings += losses.lost_rows(today, before, data.max_invalid_fraction)
    has_answers = SourceMetrics.of(job.inputs.source_rows).kind != "text"
    # Answers from documents may recur too, and change with their document.
    looks_labelled = before and before.looks_labelled and data.generate != "questions"
    is_labelled = has_answers and (data.labels or looks_labelled)
    names = _label_names(today, accepted) if is_labelled else None
    if names and isinstance(data.labels, tuple):
        findings += labels.unlisted(today, names, data.labels)
    if before:
        aged = _aged_out(job, today, before)
        gone = losses.gone_rows(today, before, aged)
        rows = _new_rows(today, before, accepted, names)
        findings += losses.gone(today, before, gone & ~written.follow_documents(today, before))
        findings += written.lost_answers(today, before)
        if names:
            findings += labels.relabelled(today, before, names)
            findings += labels.odd_labels(today, before, rows, names)
            findings += labels.shares(today, before, ~aged, names)
        if has_answers:
            findings += disputed_rows(scorer, today, before, accepted, rows, names)
        new += _new_files(rows, before)
        new += written.changes(today, before)
        if names:
            new += _new_labels(today, before, names)
        if count := int(gone.sum()):
            new.append(f"{count:,} rows that {before.name} was trained on are gone.")
    floods, unchecked = check_feedback(today, before, accepted, are_labels=bool(names))
    findings, new = findings + floods, new + unchecked
    Findings(findings=tuple(findings), new=tuple(new)).write(job.out / FINDINGS)
    (job.out / PAGE).write_text(_page(findings, new), encoding="utf-8")
    ids = sorted({each.id for each in findings})
    metrics = CheckMetrics(findings=ids).as_json()
    return Output(identity=hash_value(ids), metrics=metrics, notices=tuple(new))


def _aged_out(job: CheckJob, today: Today, before: Before) -> Mask:
    """The live release's rows that have aged out, or been pushed from the sample."""
    data, files = job.recipe.data, before.rows["file"].to_pylist()
    left = np.zeros(len(files), bool)
    if any(source.window_days for source in (data, *data.mix)):
        aged = aged_out_files(job.invocation.file, SOURCE_ROWS.pin(job.invocation))
        left = np.array([name in aged for name in files], bool)
    drawn = draws(before.numbers("key"), before.numbers("origin"))
    for field, _, source in sources_of(data):
        read = today.table.read_from(source=field)
        if source.max_samples and len(read) >= source.max_samples:
            is_its = before.is_own
            if field != "data":
                is_its = np.array([name.startswith(f"{field}:") for name in files], bool)
            left |= is_its & (drawn > draws_of(today.table.table)[read].max())
    return left


def _label_names(today: Today, accepted: Accepted) -> dict[int, str]:
    """By the hash of each. One that has left the data may still be in the live release's test."""
    tested = {item.label for test in accepted.tests if test.task.labelled for item in test.items}
    rows = np.flatnonzero(today.is_own_kept)
    answers, first = np.unique(today.answers[rows], return_index=True)
    texts = [answer_text(today.table.row(at)) for at in rows[first].tolist()]
    names = dict(zip(answers.tolist(), texts, strict=True))
    return {fingerprint(label): label for label in tested if label} | names


def _new_rows(
    today: Today, before: Before, accepted: Accepted, labels: Mapping[int, str] | None
) -> dict[str, Positions]:
    """By file. Held-out ones count too, for they come from the same export."""
    table = today.table
    tested = [item.origin for test in accepted.tests for item in test.items]
    is_known = today.among(before.rows["id"]) | np.isin(table.origins, np.array(tested, np.int64))
    has_old_prompt = np.isin(table.origins, before.numbers("origin"))
    if labels:  # Another label for an old prompt is counted, and needs no model.
        is_known |= has_old_prompt
    else:
        is_known |= has_old_prompt & np.isin(today.answers, [*before.labels])
    is_new = today.is_own_kept & is_changed(today, before) & ~is_known
    return today.by_file(today.distinct(is_new))


def _new_files(new: Mapping[str, Positions], before: Before) -> Iterator[str]:
    files = [*new.items()]
    for file, rows in files[-FILES_SHOWN:]:
        yield f"{file} has {len(rows):,} rows that {before.name} did not have."
    if earlier := files[:-FILES_SHOWN]:
        count = sum(len(rows) for _, rows in earlier)
        yield f"{len(earlier):,} more files have {count:,} such rows."


def _new_labels(today: Today, before: Before, labels: Mapping[int, str]) -> Iterator[str]:
    counts = today.count_answers(today.distinct(today.is_own_kept))
    trained = today.count_answers(today.distinct(today.is_own & today.is_trained))
    unknown = [answer for answer in counts if answer not in before.labels]
    for answer in unknown[:FILES_SHOWN]:
        held = counts[answer] - trained[answer]
        tested = f"{held:,} are held out to test it" if held else "none is held out to test it"
        yield f"The label {labels[answer][:60]!r} is new, with {counts[answer]:,} rows: {tested}."
    if more := len(unknown[FILES_SHOWN:]):
        yield f"{more:,} more labels are new."


def _page(findings: list[Finding], new: list[str]) -> str:
    lines = []
    for each in findings:
        lines.append(f"- {markdown.escape(each.text, 600)}")
        lines += [f"  - {markdown.escape(row)}" for row in each.rows]
    page = "### What looks wrong\n\n" + ("\n".join(lines) or "Nothing.") + "\n"
    if new:
        page += "\n### What is new\n\n" + "".join(f"- {markdown.escape(each)}\n" for each in new)
    return page
