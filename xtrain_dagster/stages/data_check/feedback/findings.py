"""What stops a run in new feedback."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.releases.floods import FEWEST_DISPUTED
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.row import with_reply
from xtrain_dagster.stages.data.verdicts import AGED_OUT, has_verdict, read_verdict
from xtrain_dagster.stages.data.wording import fingerprint, prompt_text, said
from xtrain_dagster.stages.data_check.feedback.answers import Answered, answered, groups_of
from xtrain_dagster.stages.data_check.feedback.floods import floods_in
from xtrain_dagster.stages.data_check.losses import MOST_GONE
from xtrain_dagster.stages.data_check.rows import Before, Mask, Today

MOST_NEW, MOST_ACCEPTED, FEWEST_OF_FILES = 50_000, 20_000, 45
"""More new rows than the first are checked in several turns."""


def check_feedback(
    today: Today, before: Before | None, accepted: Accepted, *, are_labels: bool
) -> tuple[list[Finding], list[str]]:
    """The findings, and notices."""
    table, findings, notices = today.table, list[Finding](), list[str]()
    if not table.is_feedback.any():
        return findings, notices
    is_known = _is_known(today, before, accepted)
    judged = is_known if before else _others(today)
    known: list[Answered] = []
    unknown = (today.is_kept | today.is_surplus) & table.is_feedback & ~is_known
    for file, rows in today.by_file(today.distinct(unknown)).items():
        # What a cap leaves of a flood may be too little to see, so the rest is checked too, once.
        is_unread = table.lines[rows] > (before.last_entry(file) if before else 0)
        kinds = _kinds(today, rows[today.is_kept[rows] | is_unread])
        if len(kinds) < FEWEST_DISPUTED:
            continue
        known = known or _accepted(today, judged, accepted, are_labels=are_labels)
        for turn in np.array_split(np.array([*kinds]), len(kinds) // MOST_NEW + 1):
            new = _answered(today, turn, are_labels=are_labels)
            its = [kinds[at] for at in turn.tolist()]
            if not (groups := [*groups_of(new, its, known, are_labels=are_labels)]):
                notices.append(
                    f"{len(turn):,} new rows of {file} were not checked, because the "
                    f"{len(known):,} accepted rows say too little about which answer fits a prompt."
                )
            for flood in floods_in(groups):
                disputed = turn[flood.disputed]
                ids = [table.ids[at] for at in disputed.tolist()]
                quoted = today.quoted(disputed[:: max(1, len(disputed) // 3)])
                findings.append(
                    _flood(file, flood.text, table.lines[turn[flood.rows]], ids, quoted)
                )
    if before:
        findings += _withdrawn(today, before)
    return findings, notices


def _flood(file: str, text: str, lines: Positions, ids: list[str], quoted: list[str]) -> Finding:
    text = f"{file}, entries {lines.min():,} to {lines.max():,}: {text}."
    found = finding(["flood", sorted(ids)], text, quoted, [file], np.unique(lines).tolist())
    return found.model_copy(update={"disputed": (*sorted(ids),)})


def _is_known(today: Today, before: Before | None, accepted: Accepted) -> Mask:
    """Rows whose prompt and answer the live release had, also those that are overruled now."""
    if before is None:
        return np.zeros(len(today.ids), bool)
    if today.read.kind == "feedback":  # Under kto, it has had bad answers too.
        return today.among(before.rows["id"]) & today.is_own
    own = (before.numbers(name)[before.is_own].tolist() for name in ("origin", "answer"))
    had = {*zip(*own, strict=True)}
    for item in (item for test in accepted.tests for item in test.items if item.reply):
        had.add((item.origin, fingerprint(said(item.reply or {}).strip())))
    pairs = zip(today.table.origins.tolist(), today.answers.tolist(), strict=True)
    return np.array([pair in had for pair in pairs], bool) & today.is_own


def _others(today: Today) -> Mask:
    """What a first release goes by: the files' rows, and the older feedback if they are few.

    Not all of it, or a flood would vouch for itself.
    """
    files = today.is_own & ~today.table.is_feedback & today.table.alive
    if files.sum() >= FEWEST_OF_FILES:
        return files
    feedback = today.is_kept & today.table.is_feedback
    return files | feedback & (np.cumsum(feedback) <= feedback.sum() / 2)


def _kinds(today: Today, rows: Positions) -> dict[int, str]:
    """By position. To confirm a suspect is to go against its neighbours, so that is left out."""
    verdicts = map(read_verdict, today.table.table["found"].take(rows).to_pylist())
    return {
        at: verdict.kind
        for at, verdict in zip(rows.tolist(), verdicts, strict=True)
        if verdict and not (verdict.row and verdict.kind == "approved")
    }


def _accepted(today: Today, rows: Mask, accepted: Accepted, *, are_labels: bool) -> list[Answered]:
    table = today.table
    positions = today.distinct(rows & (table.sizes > 0))
    sample = positions[np.argsort(table.numbers("prompt")[positions], kind="stable")][
        :MOST_ACCEPTED
    ]
    known = [
        answered(prompt_text(row), with_reply(row)[-1], is_label=are_labels)
        for _, row in table.each_row(np.sort(sample))
        if row.label is not False
    ]
    # Other suites may be about anything.
    tests = [test for test in accepted.tests if are_labels and test.task.labelled]
    items = [item for test in tests for item in test.items][:MOST_ACCEPTED]
    return known + [answered(i.question, i.reply, is_label=True) for i in items if i.reply]


def _answered(today: Today, rows: Positions, *, are_labels: bool) -> list[Answered]:
    return [
        answered(prompt_text(row), with_reply(row)[-1], is_label=are_labels)
        for _, row in today.table.each_row(rows)
    ]


def _withdrawn(today: Today, before: Before) -> Iterator[Finding]:
    """An entry that gives no row can still take one away: a bad rating, or one that is too long."""
    table, origins = today.table, before.numbers("origin")
    is_trained = today.among(before.rows["id"])
    is_taken = is_trained & today.is_overruled
    left = np.setdiff1d(table.origins[is_taken], table.origins[today.is_kept | today.is_surplus])
    is_current = np.asarray(pc.not_equal(table.table["reason"].fill_null(""), AGED_OUT), bool)
    is_cause = has_verdict(table.table) & is_current & ~is_trained & np.isin(table.origins, left)
    for file, its in today.by_file(np.flatnonzero(is_cause)).items():
        had = today.distinct(is_taken & np.isin(table.origins, table.origins[its]))
        if len(had) >= FEWEST_DISPUTED and len(had) > MOST_GONE * len(origins):
            text = (
                f"bad ratings and other entries that give no row take away {len(had):,} of the "
                f"{len(origins):,} rows of {before.name}"
            )
            ids = [table.ids[at] for at in had.tolist()]
            yield _flood(file, text, table.lines[its], ids, today.quoted(had[table.sizes[had] > 0]))
