"""Rows that are lost on the way to training, and rows that the live release had and are gone."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow.compute as pc

from xtrain_dagster.releases.findings import ROWS_SHOWN, Finding, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.authors import RESERVED
from xtrain_dagster.stages.data.refusals import generating_advice
from xtrain_dagster.stages.data_check.rows import Before, Mask, Today, is_changed, is_feedback

FEWEST_ROWS = 5
MOST_LOST, MORE_THAN_BEFORE = 0.25, 0.15
MOST_GONE, MOST_GONE_OF_A_FILE = 0.2, 0.5
FAULTS = ("invalid", "empty")


def lost_rows(today: Today, before: Before | None, max_invalid: float) -> Iterator[Finding]:
    """What a transform drops counts only against what it dropped before.

    Nobody can mend an entry of feedback, so those count only where they are all the data.
    """
    table, faults = today.table, (*FAULTS, "filtered") if before else FAULTS
    causes = {at: f"{d.reason}: {d.detail}" for at, d in table.drops.items() if d.reason in faults}
    unfit = {row["id"]: row for row in today.untokenised.to_pylist()}
    is_unfit = today.among(today.untokenised["id"])
    for at in np.flatnonzero(is_unfit).tolist():
        causes[at] = "{reason}: {detail}".format(**unfit[table.ids[at]])
    limit = max(MOST_LOST, max_invalid)
    if before:
        limit = max(limit, _share_lost(before, faults) + MORE_THAN_BEFORE)
    files = {name: digest for name, digest in today.digests.items() if not is_feedback(name)}
    counts = ~table.is_feedback if files else np.ones(len(today.ids), bool)
    lost = np.array(sorted(at for at in causes if counts[at]), np.int64)
    # Rows that never reach the tokenizer, such as copies, would hide how many it drops.
    counted = today.distinct(today.is_kept & ~is_unfit & counts)
    groups = {"The data": (lost, len(lost) + len(counted))}
    if before and len(lost) <= limit * (len(lost) + len(counted)):
        groups = {
            name: (rows, today.sizes[name])
            for name, rows in today.by_file(lost).items()
            if name in files and files[name] != before.digests.get(name)
        }
    for name, (rows, total) in groups.items():
        if len(rows) >= FEWEST_ROWS and len(rows) > limit * total:
            kinds = Counter(causes[at].partition(":")[0] for at in rows.tolist())
            firsts = {causes[at].partition(":")[0]: at for at in rows[::-1].tolist()}
            shown = list(dict.fromkeys([*firsts.values(), *rows[:ROWS_SHOWN].tolist()]))
            yield finding(
                ["lost", files.get(name) or files, len(rows) if files else sorted(kinds)],
                f"{name} loses {len(rows):,} of {total:,} rows before training "
                f"({', '.join(f'{n:,} {kind}' for kind, n in kinds.most_common())})."
                + generating_advice(causes[at] for at in rows.tolist()),
                [f"{table.place(at)}: {causes[at]}" for at in shown],
                _losing_files(today, before, rows[~table.is_feedback[rows]], limit),
            )


def _losing_files(today: Today, before: Before | None, lost: Positions, limit: float) -> list[str]:
    """The new and changed files that are over the limit by themselves."""
    files = today.by_file(lost[is_changed(today, before)[lost] if before else today.is_own[lost]])
    return [name for name, rows in files.items() if len(rows) > limit * today.sizes[name]]


def gone_rows(today: Today, before: Before, aged: Mask) -> Mask:
    """Among the live release's. Not those that were excluded, corrected, rated or have aged out."""
    table, dropped = today.table, today.dropped
    spare = dropped.filter(pc.field("reason").isin(["excluded", RESERVED]))
    remains = today.is_kept | today.is_surplus | today.among(spare["id"])
    present = np.asarray(pc.is_in(before.rows["id"], today.ids.filter(remains)), bool)
    # A record that has been blanked was withdrawn on purpose. Many of them count as lost.
    is_named = remains | ~np.asarray(table.table["row"].is_valid(), bool)
    is_named &= np.asarray(pc.not_equal(table.table["reason"].fill_null(""), "filtered"), bool)
    present |= np.isin(before.numbers("key"), table.numbers("key")[is_named])
    present |= np.isin(before.numbers("prompt"), table.numbers("prompt")[remains])
    present |= np.isin(before.numbers("origin"), table.origins[remains])
    # `check_feedback` counts those that are overruled, and not replaced.
    present |= np.isin(before.numbers("origin"), table.origins[today.is_overruled])
    is_unfit = pc.is_in(before.rows["id"], today.untokenised["id"].combine_chunks())
    is_judged = before.is_feedback & np.isin(before.numbers("origin"), today.judged)
    present |= is_judged & ~np.asarray(is_unfit, bool)
    return ~present & ~aged


def gone(today: Today, before: Before, rows: Mask) -> Iterator[Finding]:
    files, missing = Counter(before.rows["file"].to_pylist()), before.rows.filter(rows)
    counts = Counter(missing["file"].to_pylist()).most_common()
    now, findings = {part.name for part in today.table.parts}, []
    for name, count in counts:
        if count >= FEWEST_ROWS and count > MOST_GONE_OF_A_FILE * files[name]:
            ids = missing.filter(pc.field("file") == name)["id"].to_pylist()
            what = "is gone, with" if name not in now else "no longer gives"
            text = f"{name} {what} {count:,} of the {files[name]:,} rows it had for {before.name}."
            findings.append(finding(["gone", sorted(ids)], text, _why_dropped(today, ids)))
    yield from findings
    if not findings and len(missing) >= FEWEST_ROWS and len(missing) > MOST_GONE * len(rows):
        ids, name = missing["id"].to_pylist(), counts[0][0]
        text = (
            f"{len(ids):,} of the {len(rows):,} rows that {before.name} was trained on are gone, "
            f"most of them from {name}."
        )
        yield finding(["gone", sorted(ids)], text, _why_dropped(today, ids))


def _why_dropped(today: Today, ids: list[str]) -> list[str]:
    """Of those that are still read, and then dropped."""
    rows = today.dropped.filter(pc.field("id").isin(ids)).slice(0, ROWS_SHOWN).to_pylist()
    return [f"{row['file']}:{row['line']}: dropped as {row['reason']}" for row in rows]


def _share_lost(before: Before, faults: Collection[str]) -> float:
    read, tokens = before.read, before.tokens
    lost = sum(read.dropped.get(reason, 0) for reason in faults) + sum(tokens.dropped.values())
    return lost / (lost + tokens.train_rows + tokens.eval_rows)
