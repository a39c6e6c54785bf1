"""Labels that have become rare or common, have changed or make no sense. No model is asked."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.answers import plain_answer
from xtrain_dagster.stages.data_check.rows import Before, Mask, Today, is_changed, is_feedback

FEWEST_ROWS, FEWEST_CHANGED = 5, 3
MOST_SHARE_GAINED = 0.3
MOST_CHANGED, MOST_CHANGED_OF_A_LABEL = 0.1, 1 / 3
MOST_ONE_OFFS = 10


def unlisted(today: Today, names: Mapping[int, str], listed: Collection[str]) -> Iterator[Finding]:
    known = {*map(plain_answer, listed)}
    strange = [answer for answer, name in names.items() if plain_answer(name) not in known]
    rows = today.distinct(today.is_own_kept & np.isin(today.answers, strange))
    for file, positions in today.by_file(rows).items():
        labels = _commonest(names[answer] for answer in today.answers[positions].tolist())
        text = f"{file} has {len(positions):,} rows whose label is not in data.labels: {labels}."
        ids = sorted(today.table.ids[at] for at in positions.tolist())
        yield finding(
            ["unlisted", ids], text, today.quoted(positions), [file], _lines(today, positions)
        )


def shares(
    today: Today, before: Before, stays: Mask, names: Mapping[int, str]
) -> Iterator[Finding]:
    """`stays` leaves out the live release's rows that have aged out.

    Honest feedback goes to the weak labels, so it counts on neither side, nor does what it judges.
    """
    rows = today.distinct(today.is_filed & ~np.isin(today.table.origins, today.judged))
    theirs = before.is_filed & ~np.isin(before.numbers("origin"), today.judged)
    now, answers = today.count_answers(rows), _as_corrected(today, before)
    had = Counter(answers[theirs & stays].tolist())
    counts = Counter(answers[theirs & (answers >= 0)].tolist())
    total = counts.total()
    is_new = is_changed(today, before) & ~today.among(before.rows["id"])
    new = today.by_file(rows[is_new[rows]])
    for answer in before.labels:
        count = counts[answer]
        name = repr(names[answer]) if answer in names else "that is no longer in the data"
        if had[answer] >= FEWEST_ROWS and now[answer] < had[answer] / 2:
            text = f"The label {name} has {now[answer]:,} rows, and {before.name} had {count:,}."
            yield finding(["shrunk", answer, now[answer], count], text)
        elif now[answer] and total and now[answer] / len(rows) > count / total + MOST_SHARE_GAINED:
            file = today.files_of(rows[today.answers[rows] == answer])[0]
            text = (
                f"The label {name} has {now[answer] / len(rows):.0%} of the rows, most of them in "
                f"{file}. It had {count / total:.0%} for {before.name}."
            )
            its_new = rows[(today.answers[rows] == answer) & is_new[rows]]
            files = [
                each
                for each, its in today.by_file(its_new).items()
                if len(its) / len(new[each]) > count / total + MOST_SHARE_GAINED
            ]
            yield finding(["swollen", answer, today.digests[file]], text, files=files)


def _as_corrected(today: Today, before: Before) -> Positions:
    """The live release's labels, with a person's in the place of the teacher's.

    A label that no row has any more stays, since an export that has lost it is likelier.
    """
    answers, origins = before.numbers("answer").copy(), before.numbers("origin")
    people = today.is_own_kept & ~today.table.is_written
    given = dict(zip(today.table.origins[people].tolist(), today.answers[people], strict=True))
    is_left = np.isin(answers, today.answers[today.is_own_kept])
    for at in np.flatnonzero(before.is_written & is_left).tolist():
        answers[at] = given.get(int(origins[at]), answers[at])
    return answers


def relabelled(today: Today, before: Before, names: Mapping[int, str]) -> Iterator[Finding]:
    """Prompts that the live release was trained on, and that a file gives another label now."""
    origins = before.numbers("origin")[before.is_filed]
    answers = before.numbers("answer")[before.is_filed]
    known = {*zip(origins.tolist(), answers.tolist(), strict=True)}
    was = {origin: answer for origin, answer in known if answer >= 0}
    rows = today.distinct(today.is_filed & today.is_trained & np.isin(today.table.origins, origins))
    # A person may correct any number of a teacher's answers.
    of_people = before.numbers("origin")[before.is_filed & ~before.is_written]
    rows = rows[today.table.is_written[rows] | np.isin(today.table.origins[rows], of_people)]
    changed = {}
    for at in rows.tolist():
        origin, answer = int(today.table.origins[at]), int(today.answers[at])
        if origin in was and (origin, answer) not in known:
            changed[at] = was[origin]
    counts = Counter(changed.values())
    hit = {
        old
        for old, count in counts.items()
        if count >= FEWEST_CHANGED and count > MOST_CHANGED_OF_A_LABEL * before.labels[old]
    }
    if len(changed) >= FEWEST_ROWS and len(changed) > MOST_CHANGED * len(origins):
        hit = {*counts}
    suspects = np.array([at for at, old in changed.items() if old in hit], np.int64)
    is_written = today.table.is_written[suspects]

    def relabelling(who: str, about: object, positions: Positions, *files: str) -> Finding:
        labels = _commonest(names.get(changed[at], "another") for at in positions.tolist())
        text = f"{who} relabels {len(positions):,} rows that {before.name} had as {labels}."
        return finding(about, text, today.quoted(positions), files)

    files = today.by_file(suspects[~is_written])
    for file in today.files_of(suspects[~is_written]):  # Quarantine takes the first.
        yield relabelling(file, ["file", today.digests[file]], files[file], file)
    if len(written := suspects[is_written]):
        ids = sorted(today.table.ids[at] for at in written.tolist())
        yield relabelling(
            f"The teacher {today.table.teachers[written[0]]}", ["rewritten", ids], written
        )


def odd_labels(
    today: Today, before: Before, new: Mapping[str, Positions], names: Mapping[int, str]
) -> Iterator[Finding]:
    """A new label is ordinary. Another spelling of an old one is not, nor one for every row."""
    spellings = {_bare(names[answer]): names[answer] for answer in before.labels if answer in names}
    for file, rows in new.items():
        unknown = rows[~np.isin(today.answers[rows], [*before.labels])]
        counts, about = today.count_answers(unknown), ["file", today.digests[file]]
        one_offs = sum(count == 1 for count in counts.values())
        if not is_feedback(file) and one_offs > max(MOST_ONE_OFFS, len(rows) / 2):
            text = (
                f"{file} has {one_offs:,} new labels with one row each. Are its columns in order?"
            )
            yield finding(about, text, today.quoted(unknown), [file])
            continue
        for answer, count in counts.items():
            if count >= FEWEST_CHANGED and (old := spellings.get(_bare(names[answer]))):
                text = f"{file} spells the label {old!r} as {names[answer]!r}, in {count:,} rows."
                its = unknown[today.answers[unknown] == answer]
                if is_feedback(file):  # Its digest changes with every entry.
                    about = ["respelt", names[answer]]
                yield finding(about, text, today.quoted(its), [file], _lines(today, its))


def _lines(today: Today, rows: Positions) -> list[int]:
    """A file is at fault as a whole, but feedback only in these entries."""
    return today.table.lines[rows[today.table.is_feedback[rows]]].tolist()


def _bare(label: str) -> str:
    return re.sub(r"[\s_.-]+", "", label.casefold())


def _commonest(labels: Iterable[str]) -> str:
    return first_few([repr(name[:60]) for name, _ in Counter(labels).most_common()])
