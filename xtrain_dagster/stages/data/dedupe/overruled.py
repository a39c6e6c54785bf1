"""Rows that later feedback on the same prompt overrules, be they feedback or the files' own."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.dedupe.same_answer import words_hash
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.verdicts import (
    REJECTED,
    UNPAIRED,
    Verdict,
    context_of,
    has_verdict,
    is_latest,
    read_verdict,
)
from xtrain_dagster.stages.data.wording import answer_text


class Answer(NamedTuple):
    exact: int
    words: int


class Said(NamedTuple):
    position: int
    answer: Answer
    verdict: Verdict


@dataclass
class Prompt:
    feedback: list[Said] = field(default_factory=list)
    rows: dict[int, Answer] = field(default_factory=dict)
    """The answer of each row of the files, by its position."""


def counting_entries(table: RowTable) -> Positions:
    """The latest for each id, whether or not it gives a row. Call it after `drop_superseded`."""
    counts = table.alive.copy()
    for source in {part.source for part in table.parts if part.is_feedback}:
        log = table.read_from(source=source)
        latest = log[is_latest(table.table.select(["key", "line"]).take(log))]
        for at in latest[~table.alive[latest]].tolist():
            counts[at] = table.drops[at].reason in (REJECTED, UNPAIRED)
    return np.flatnonzero(counts & has_verdict(table.table))


def drop_overruled(
    table: RowTable, files: Positions, entries: Positions, *, are_labels: bool
) -> None:
    """Only where answers are labels can just one be right."""
    for prompt in _prompts(table, files, entries):
        current = [*_still_current(table, prompt, has_files=bool(len(files)))]
        standing = [*_uncontradicted(table, current, are_labels=are_labels)]
        for position, answer in prompt.rows.items():
            if against := next((s for s in standing if _overrules(s, answer, are_labels)), None):
                _drop(table, position, against.position)


def _prompts(table: RowTable, files: Positions, entries: Positions) -> list[Prompt]:
    """Those on which two records may disagree."""
    prompts, answers = table.numbers("prompt"), table.numbers("answer")
    files = files[np.isin(prompts[files], prompts[entries])]
    values, counts = np.unique(prompts[np.concatenate([files, entries])], return_counts=True)
    shared = {*values[counts > 1].tolist()}
    read = map(read_verdict, table.table["found"].take(entries).to_pylist())
    verdicts = {
        at: verdict
        for at, verdict in zip(entries.tolist(), read, strict=True)
        if verdict and (prompts[at] in shared or verdict.row)
    }
    found: defaultdict[tuple[int, str], Prompt] = defaultdict(Prompt)
    for at, row in table.each_row(np.array([*verdicts, *files], np.int64)):
        answer = Answer(answers[at], words_hash(answer_text(row)))
        if verdict := verdicts.get(at):
            found[prompts[at], verdict.context].feedback.append(Said(at, answer, verdict))
        elif row.label is not False and (prompt := found.get((prompts[at], context_of(row)))):
            prompt.rows[at] = answer
    return [*found.values()]


def _oldest_first(table: RowTable, feedback: list[Said]) -> Iterator[Said]:
    """Within a log by number, since a clock can be set back. Between logs by time."""
    logs = [[*log] for _, log in groupby(feedback, lambda said: table.part_of[said.position])]
    return heapq.merge(*logs, key=lambda said: said.verdict.at)


def _still_current(table: RowTable, prompt: Prompt, *, has_files: bool) -> Iterator[Said]:
    """A verdict on a row lapses when that row is changed. A confirmation also goes with its row."""
    given = {answer.exact for answer in prompt.rows.values()}
    for said in _oldest_first(table, prompt.feedback):
        verdict = said.verdict
        judged = said.answer.exact if verdict.wrong is None else verdict.wrong
        if verdict.row and judged not in given and prompt.rows:
            _drop(table, said.position, max(prompt.rows))
        elif verdict.row and judged not in given and has_files and verdict.kind == "approved":
            _drop(table, said.position, None)
        else:
            given.add(said.answer.exact)
            yield said


def _uncontradicted(table: RowTable, feedback: list[Said], *, are_labels: bool) -> Iterator[Said]:
    """Newest first. One that is overruled still holds against those before it.

    It holds against the files too, in the name of the newest answer, if there is one.
    """
    right, wrong = dict[int, Said](), dict[int | None, Said]()
    label: Said | None = None
    for said in reversed(feedback):
        verdict, (answer, words) = said.verdict, said.answer
        if verdict.kind == "rejected":
            against = right.get(answer)
        else:
            against, label = wrong.get(answer) or wrong.get(words), label or said
            if against is None and are_labels and label.answer != said.answer:
                against = label
            if against is None:
                right.setdefault(answer, said)
        if against:
            _drop(table, said.position, against.position)
        if verdict.wrong in right:
            continue
        for each in {verdict.wrong, None if are_labels else verdict.words} - {None}:
            wrong.setdefault(each, said)
        if not against:
            yield said
        elif right and verdict.kind == "corrected":
            yield next(iter(right.values()))._replace(verdict=verdict)


def _overrules(said: Said, answer: Answer, are_labels: bool) -> bool:
    """A rating of a model's answer is too little to take a row from the files."""
    verdict = said.verdict
    if verdict.kind != "corrected":
        return answer.exact == verdict.wrong and verdict.row is not None
    if are_labels:
        return answer != said.answer
    return answer.exact == verdict.wrong or answer.words == verdict.words


def _drop(table: RowTable, position: int, by: int | None) -> None:
    if table.alive[position]:
        detail = "it confirms a row that is gone" if by is None else f"by {table.place(by)}"
        table.drop(position, Drop("superseded", detail, by))
