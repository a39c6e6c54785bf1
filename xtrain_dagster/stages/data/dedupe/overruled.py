"""Rows that later feedback on the same prompt overrules, be they feedback or the files' own."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.verdicts import (
    REJECTED,
    UNPAIRED,
    Verdict,
    context_of,
    has_verdict,
    read_verdict,
)


class Said(NamedTuple):
    position: int
    answer: int
    verdict: Verdict


@dataclass
class Prompt:
    feedback: list[Said] = field(default_factory=list)
    """Oldest first."""
    rows: dict[int, int] = field(default_factory=dict)
    """The answer of each row of the files, by its position."""


def drop_overruled(table: RowTable, files: Positions, *, are_labels: bool) -> None:
    """Call it after `drop_superseded`. Only where answers are labels can just one be right."""
    for prompt in _prompts(table, files):
        current = [*_still_current(table, prompt, has_files=bool(len(files)))]
        standing = [*_uncontradicted(table, current, are_labels=are_labels)]
        for position, answer in prompt.rows.items():
            if against := next((s for s in standing if _overrules(s, answer, are_labels)), None):
                _drop(table, position, against.position)


def _prompts(table: RowTable, files: Positions) -> list[Prompt]:
    """Those on which two records may disagree."""
    prompts, answers = table.numbers("prompt"), table.numbers("answer")
    feedback = _counting(table)
    files = files[np.isin(prompts[files], prompts[feedback])]
    values, counts = np.unique(prompts[np.concatenate([files, feedback])], return_counts=True)
    is_shared = np.isin(prompts[feedback], values[counts > 1]).tolist()
    found: defaultdict[tuple[int, str], Prompt] = defaultdict(Prompt)
    texts = table.table["found"].take(feedback).to_pylist()
    for at, verdict, shared in zip(
        feedback.tolist(), map(read_verdict, texts), is_shared, strict=True
    ):
        if verdict and (shared or verdict.row):
            found[prompts[at], verdict.context].feedback.append(Said(at, answers[at], verdict))
    for at, row in table.each_row(files):
        if row.label is not False and (prompt := found.get((prompts[at], context_of(row)))):
            prompt.rows[at] = answers[at]
    return [*found.values()]


def _counting(table: RowTable) -> Positions:
    """The entries that are the latest for their id, whether or not they give a row."""
    keys = table.numbers("key")
    named = np.flatnonzero(table.is_feedback & (keys >= 0)).tolist()
    counts = table.alive.copy()
    for at in dict(zip(keys[named].tolist(), named, strict=True)).values():
        counts[at] = table.alive[at] or table.drops[at].reason in (REJECTED, UNPAIRED)
    return np.flatnonzero(counts & has_verdict(table.table))


def _still_current(table: RowTable, prompt: Prompt, *, has_files: bool) -> Iterator[Said]:
    """A verdict on a row lapses when that row is changed. A confirmation also goes with its row."""
    given = {*prompt.rows.values()}
    for said in prompt.feedback:
        verdict = said.verdict
        judged = said.answer if verdict.wrong is None else verdict.wrong
        if verdict.row and judged not in given and prompt.rows:
            _drop(table, said.position, max(prompt.rows))
        elif verdict.row and judged not in given and has_files and verdict.kind == "approved":
            _drop(table, said.position, None)
        else:
            given.add(said.answer)
            yield said


def _uncontradicted(table: RowTable, feedback: list[Said], *, are_labels: bool) -> Iterator[Said]:
    """Newest first. One that is overruled still holds against those before it."""
    right, wrong = dict[int, int](), dict[int, int]()
    label: Said | None = None
    for said in reversed(feedback):
        if said.verdict.kind == "rejected":
            against = right.get(said.answer)
        else:
            against, label = wrong.get(said.answer), label or said
            if against is None and are_labels and label.answer != said.answer:
                against = label.position
            if against is None:
                right.setdefault(said.answer, said.position)
        is_current = said.verdict.wrong not in right
        if said.verdict.wrong is not None and is_current:
            wrong.setdefault(said.verdict.wrong, said.position)
        if against is not None:
            _drop(table, said.position, against)
        elif is_current:
            yield said


def _overrules(said: Said, answer: int, are_labels: bool) -> bool:
    """A rating of a model's answer is too little to take a row from the files."""
    verdict = said.verdict
    if verdict.kind == "corrected" and are_labels:
        return answer != said.answer
    return answer == verdict.wrong and (verdict.kind == "corrected" or verdict.row is not None)


def _drop(table: RowTable, position: int, by: int | None) -> None:
    if table.alive[position]:
        detail = "it confirms a row that is gone" if by is None else f"by {table.place(by)}"
        table.drop(position, Drop("superseded", detail, by))
