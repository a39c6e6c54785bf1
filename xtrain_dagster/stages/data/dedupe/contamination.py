"""Training rows that repeat or quote a validation row or an item of the evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.dedupe.words import Hashes, Words, locate, words_of
from xtrain_dagster.stages.data.parallel import ordered_map
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.wording import normalise, said, whole_text

RUN = 13
PHRASE = 5
"""Templates are found by shorter runs, or a run from a template into its slot would count."""
SAMPLE = 2000
COMMON_SHARE = 0.01
COMMON_AMONG_ITEMS = 3
COMMON_AMONG_ROWS = 11
SMALL_TALK_WORDS = 5


@dataclass(frozen=True)
class HeldOutText:
    task: str
    id: str
    prompt: str
    """Normalised, as is `text`."""
    text: str


def drop_contaminated(
    table: RowTable,
    train: Positions,
    validation: Positions,
    items: list[HeldOutText],
    reporter: Reporter,
    *,
    by_runs: bool,
) -> None:
    """Held-out texts are numbered: first the items, then the rows."""
    if not items and not len(validation):
        return

    def drop(position: int, number: int, shared: str) -> None:
        if number < len(items):
            detail = f"{shared} item {items[number].id} of {items[number].task}"
            table.drop(position, Drop("contaminated", detail))
        else:
            twin = validation[number - len(items)]
            detail = f"{shared} the held-out row {table.place(twin)}"
            table.drop(position, Drop("contaminated", detail, twin))

    prompts = table.numbers("prompt")
    held_out = {prompt: len(items) + i for i, prompt in enumerate(prompts[validation].tolist())}
    for position in train[np.isin(prompts[train], prompts[validation])].tolist():
        drop(position, held_out[prompts[position]], "it has the prompt of")
    known, owners = _held_out_runs(table, validation, items)
    asked = {_bare(item.prompt): i for i, item in enumerate(items) if item.prompt}
    train = np.sort(table.living(train))
    suspects, repeats, rows_with_run = _survey(table, train, known, asked, reporter)
    turns = Counter(number for _, number, is_whole in repeats if not is_whole)
    for position, number, is_whole in repeats:
        if table.alive[position] and (is_whole or turns[number] < COMMON_AMONG_ROWS):
            drop(position, number, "it has the prompt of")
    suspects = table.living(suspects)
    if not by_runs or not len(suspects):
        return
    phrases = _template_phrases(table, train, validation, items)
    frequent = known[rows_with_run >= COMMON_AMONG_ROWS]

    def quotes_in(batch: Positions) -> list[tuple[int, int]]:
        words = Words.of([whole_text(row) for row in table.rows(batch)])
        boilerplate = words.covered(phrases, PHRASE) | words.covered(frequent, RUN)
        before = np.concatenate(([0], np.cumsum(boilerplate)))
        starts, hashes = words.runs(RUN)
        found = locate(hashes, known)
        telling = (found >= 0) & (before[starts + RUN] == before[starts])
        rows, first = np.unique(words.owners[starts[telling]], return_index=True)
        return list(zip(batch[rows].tolist(), owners[found[telling][first]].tolist(), strict=True))

    for quotes in ordered_map(quotes_in, table.in_batches(suspects)):
        for position, number in quotes:
            drop(position, number, f"it shares {RUN} words in a row with")


def _held_out_runs(
    table: RowTable, validation: Positions, items: list[HeldOutText]
) -> tuple[Hashes, NDArray[np.int32]]:
    """Every distinct run, sorted, and the number of the first text that has it."""

    def runs(texts: Sequence[str], first: int) -> tuple[Hashes, NDArray[np.int32]]:
        words = Words.of(texts)
        starts, hashes = words.runs(RUN)
        return hashes, (first + words.owners[starts]).astype(np.int32)

    batches = list(table.in_batches(validation))
    firsts = accumulate(map(len, batches), initial=len(items))
    found = [runs([item.text for item in items], 0)]
    found += ordered_map(
        lambda pair: runs([whole_text(row) for row in table.rows(pair[0])], pair[1]),
        zip(batches, firsts, strict=False),
    )
    known, first = np.unique(np.concatenate([hashes for hashes, _ in found]), return_index=True)
    return known, np.concatenate([owners for _, owners in found])[first]


def _survey(
    table: RowTable, train: Positions, known: Hashes, asked: dict[str, int], reporter: Reporter
) -> tuple[Positions, list[tuple[int, int, bool]], NDArray[np.int32]]:
    """The rows that have a held-out run, those that ask an item's prompt, and each run's rows."""

    def survey(batch: Positions) -> tuple[int, Positions, list[tuple[int, int, bool]], Positions]:
        rows = table.rows(batch)
        repeats = []
        if asked:
            for at, row in zip(batch.tolist(), rows, strict=True):
                repeats += [
                    (at, asked[text], whole) for text, whole in _prompts(row) if text in asked
                ]
        words = Words.of([whole_text(row) for row in rows])
        starts, hashes = words.runs(RUN)
        hit = locate(hashes, known) >= 0
        runs = known.searchsorted(words.once_a_text(starts[hit], hashes[hit]))
        return len(batch), batch[np.unique(words.owners[starts[hit]])], repeats, runs

    suspects, repeats, counts, done = [train[:0]], [], np.zeros(len(known), np.int32), 0
    for size, positions, repeated, runs in ordered_map(survey, table.in_batches(train)):
        suspects.append(positions)
        repeats += repeated
        np.add.at(counts, runs, 1)
        reporter.progress(done := done + size, len(train), "decontaminating")
    return np.concatenate(suspects), repeats, counts


def _prompts(row: Row) -> Iterator[tuple[str, bool]]:
    """What the row asks, and whether that is all it asks. "Yes" in a long chat is no prompt."""
    turns = [normalise(said(each)) for each in row.messages if each["role"] == "user"]
    for turn in turns or [normalise(row.text)]:
        if len(turns) <= 1 or len(words_of(turn)) >= SMALL_TALK_WORDS:
            yield _bare(turn), len(turns) <= 1


def _bare(prompt: str) -> str:
    return prompt.rstrip(" .?!。") or prompt


def _template_phrases(
    table: RowTable, train: Positions, validation: Positions, items: list[HeldOutText]
) -> Hashes:
    """Phrases that many different prompts of one task, or of one side of the split, have."""
    tasks: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for item in items:
        tasks[item.task][item.prompt] = item.text
    common = [_common([*texts.values()][:SAMPLE], COMMON_AMONG_ITEMS) for texts in tasks.values()]
    prompts = table.numbers("prompt")
    for side, least in ((validation, COMMON_AMONG_ITEMS), (train, COMMON_AMONG_ROWS)):
        by_id = sorted(
            side[np.isin(prompts[side], np.unique(prompts[side])[:SAMPLE])].tolist(),
            key=table.ids.__getitem__,
        )
        sample = np.array([*{prompts[position]: position for position in by_id}.values()], np.int64)
        texts = (whole_text(row) for part in table.in_batches(sample) for row in table.rows(part))
        common.append(_common(texts, least))
    return np.unique(np.concatenate(common))


def _common(texts: Iterable[str], least: int) -> Hashes:
    # Templates stand at the two ends of a text, so the middle of a long one can go.
    ends = [text if len(text) < 4000 else f"{text[:2000]} {text[-2000:]}" for text in texts]
    return Words.of(ends).common(PHRASE, max(least, COMMON_SHARE * len(ends)))
