"""The kept rows whose label similar rows speak against. Nothing is changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from xtrain_dagster.base import markdown
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.confirmed_labels import labelled_hash
from xtrain_dagster.stages.data.eval_sets.answers import final_answer, plain_answer
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.row_table import RowTable
from xtrain_dagster.stages.data.shards import Split
from xtrain_dagster.stages.data.stages import DatasetJob
from xtrain_dagster.stages.data.wording import answer_text, prompt_text
from xtrain_dagster.stages.data.wrong_labels.listing import SUSPECTS_FILE, Suspect, write_suspects
from xtrain_dagster.stages.data.wrong_labels.support import (
    FEWEST_PROMPTS,
    MOST_LABELS,
    WRONG_SHARE,
    Example,
    support_for,
)
from xtrain_dagster.stages.data.wrong_labels.vectors import ends_of

FEWEST_ROWS, MOST_ROWS = 50, 100_000
CHARACTERS_READ = 100_000_000
LEAST_SCORE = 0.15
SHOWN = 10


@dataclass(frozen=True)
class Suspected:
    count: int | None = None
    """None where the answers are no labels."""
    notices: tuple[str, ...] = ()
    sections: tuple[str, ...] = ()
    """For the asset's page."""


def find_suspects(table: RowTable, sides: Mapping[Split, Positions], job: DatasetJob) -> Suspected:
    """Writes them to the stage's folder. `sides` has the rows that are kept."""
    if (confirmed := job.pins.confirmed) is None:
        return Suspected()
    kept = np.setdiff1d(np.concatenate([*sides.values()]), table.read_from(role="mixed"))
    # By hash, so that the sample is even, and keeps the rows of one prompt together.
    by_prompt = np.lexsort((table.numbers("answer")[kept], table.numbers("prompt")[kept]))
    examples = read_examples(table, np.sort(kept[by_prompt[:MOST_ROWS]]))
    if len(examples) < FEWEST_ROWS:
        write_suspects(job.out, [])
        return Suspected(0)
    support = support_for([*examples.values()], [*examples.values()])
    scores = support.is_judged * WRONG_SHARE / (WRONG_SHARE + (1 - WRONG_SHARE) * support.odds)
    splits = {at: name for name, side in sides.items() for at in side.tolist() if at in examples}
    found, hashes = {}, {*confirmed.values()}
    for at, score, likelier in zip(examples, scores.tolist(), support.likeliest, strict=True):
        if score >= LEAST_SCORE and not _is_confirmed(table.row(at), confirmed, hashes):
            place = table.parts[table.part_of[at]].name, int(table.lines[at])
            label = examples[at][1]
            found[at] = Suspect(table.ids[at], *place, label, likelier, round(score, 4), splits[at])
    found = dict(sorted(found.items(), key=lambda pair: (-pair[1].score, pair[1].id)))
    write_suspects(job.out, [*found.values()])
    limits = [*_limits(len(kept), int((~support.is_judged).sum()))]
    notices = [_notice([*found.values()], job.invocation.file.name)] if found else []
    if len(kept) > MOST_ROWS:
        notices.append(limits[0])
    sections = ["### Labels that may be wrong", _worst(table, found), *limits]
    return Suspected(len(found), (*notices,), (*sections,))


def read_examples(table: RowTable, positions: Positions) -> dict[int, Example]:
    """By position. A row that calls its reply a bad one, or has none, is no example."""
    most = CHARACTERS_READ // max(1, len(positions))
    return {
        at: (ends_of(prompt_text(row), most), label)
        for at, row in table.each_row(positions)
        if row.label is not False and (label := label_of(row))
    }


def label_of(row: Row) -> str:
    turns = with_reply(row)
    return plain_answer(final_answer(turns[-1]["content"])) if turns else ""


def _is_confirmed(row: Row, ids: Mapping[str, int], hashes: set[int]) -> bool:
    return row.id in ids or labelled_hash(prompt_text(row), answer_text(row)) in hashes


def _notice(suspects: list[Suspect], recipe: str) -> str:
    worst, tested = suspects[0], sum(each.split == "test" for each in suspects)
    rows = f"{len(suspects):,} rows" if len(suspects) > 1 else "1 row"
    in_test = f" ({tested:,} in the test)" if tested else ""
    return (
        f"{rows} may have the wrong label{in_test}, such as {worst.file}:{worst.line}. None was "
        f"changed. See {SUSPECTS_FILE}, or go through them: xtrain review {recipe}"
    )


def _limits(rows: int, unjudged: int) -> Iterator[str]:
    if rows > MOST_ROWS:
        yield f"Wrong labels were looked for in a sample of {MOST_ROWS:,} of the {rows:,} rows."
    if unjudged:
        yield (
            f"{unjudged:,} rows were not judged. That takes two labels with {FEWEST_PROMPTS} "
            f"prompts each, and covers the {MOST_LABELS:,} commonest of those."
        )


def _worst(table: RowTable, found: Mapping[int, Suspect]) -> str:
    if not found:
        return "None was found."
    rows = [
        (
            table.place(at),
            prompt_text(table.row(at)),
            s.label,
            s.likelier,
            f"{s.score:.2f}",
            s.split,
        )
        for at, s in [*found.items()][:SHOWN]
    ]
    shown = markdown.table(("Row", "Prompt", "Label", "Likelier", "Score", "Split"), rows)
    return f"{shown}\n\n{SUSPECTS_FILE} has all {len(found):,}."
