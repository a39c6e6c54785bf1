"""Hashes of what `predict` was asked and answered, by which a corrected file is read back."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.base.files import replacing
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.pipeline.predict.inputs import Inputs
from xtrain_dagster.pipeline.predict.journal import Journal
from xtrain_dagster.pipeline.predict.questions import Question, Questions
from xtrain_dagster.pipeline.predict.saved_cells import TextKind, imprint_of, tidied
from xtrain_dagster.pipeline.predict.writers.rows import text_of
from xtrain_dagster.stages.data.values import BadRowError, column_name
from xtrain_dagster.stages.data.wording import fingerprint, said

CORRECTION, MARK = "correction", "right_or_wrong"
"""The columns that a person may add to the output."""
MOST_ROWS = 1 << 20
"""Of one file. A spreadsheet holds no more."""
MOST_BYTES, MOST_FILES = 256 << 20, 1000
"""Of a recipe's notes. The oldest go first."""
GROUP_ROWS = 16_384
HEADING = b"xtrain.heading"


class NotedRow(NamedTuple):
    prompt: int
    letters: int
    """What is left of the prompt after any saving."""
    signature: int
    verdict: int
    """Of the input's own cells under `CORRECTION` and `MARK`, which no person added since."""
    confidence: float
    """NaN where there is none."""
    exact: int
    saved: int
    kind: TextKind
    """These three are the answer's `Imprint`."""


SCHEMA = pa.schema(
    dict.fromkeys(NotedRow._fields, pa.int64()) | {"confidence": pa.float64(), "kind": pa.string()}
)


class NoteHeading(Stored):
    """How the prompts of one file were made."""

    release: int
    input_column: str | None
    columns: tuple[int, ...]
    """Hashes of the names of the input's columns, in their order."""

    @classmethod
    def of(cls, release: int, input_column: str | None, names: Iterable[str]) -> "NoteHeading":
        return cls(release=release, input_column=input_column, columns=(*map(column_hash, names),))


def noted_rows(inputs: Inputs, journal: Journal, questions: Questions) -> Iterator[NotedRow]:
    for row, answer in zip(inputs, journal.answers(), strict=True):
        try:
            question = questions.of(row.record)
        except BadRowError:
            continue
        text = answer.prediction or ""
        prompt, letters = prompt_hashes(question, questions.trained.system_prompt)
        yield NotedRow(
            prompt,
            letters,
            signature_of(row.values.values(), text, answer.confidence),
            verdict_hash({column_name(name): value for name, value in row.values.items()}),
            math.nan if answer.confidence is None else answer.confidence,
            *imprint_of(text),
        )


def prompt_hashes(question: Question, system_prompt: str | None) -> tuple[int, int]:
    turns = (each for each in question.messages if each["content"] != system_prompt)
    text = " ".join([*map(said, turns), *map(text_of, question.tools)])
    letters = re.sub(r"[^0-9A-Za-z]|\b0+", "", text)
    return fingerprint(re.sub(r"[ \t\r\n]+", " ", text).strip(" ")), fingerprint(letters.lower())


def signature_of(cells: Iterable[Any], answer: str, confidence: float | None) -> int:
    """Tells which prediction wrote a row, without knowing how that made its prompts."""
    longest = max(((len(text), text) for text in map(text_of, cells)), default=(0, ""))[1]
    own = tidied(answer) if confidence is None else f"{confidence:.6f}"
    return fingerprint(f"{tidied(longest)} {own}")


def verdict_hash(cells: Mapping[str, Any]) -> int:
    texts = (tidied(text_of(cells.get(name))).casefold() for name in (CORRECTION, MARK))
    return fingerprint("\0".join(texts))


def column_hash(name: str) -> int:
    return fingerprint(column_name(name))


class PredictionNotes:
    def __init__(self, home: Home, recipe: str) -> None:
        self.folder = home.traffic / recipe / "predicted"

    def write(self, request: str, heading: NoteHeading, rows: Iterable[NotedRow]) -> list[str]:
        """Gives a notice if it fails: the answers are worth more than their note."""
        try:
            self._write(request, heading, rows)
        except Exception as error:
            return [
                f"The answers could not be noted in {self.folder} ({cause_of(error)}). To hand "
                f"corrections back with xtrain review, put them in a column named {CORRECTION}."
            ]
        return []

    def _write(self, request: str, heading: NoteHeading, rows: Iterable[NotedRow]) -> None:
        """The same request to the same release takes the place of its earlier note."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        path = self.folder / f"{heading.release}-{request[:32]}.parquet"
        schema, rest = SCHEMA.with_metadata({HEADING: heading.as_text()}), islice(rows, MOST_ROWS)
        with replacing(path) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            while group := [*islice(rest, GROUP_ROWS)]:
                writer.write_table(pa.table([*map(list, zip(*group, strict=True))], schema))
        size = 0
        for count, (old, length) in enumerate(self._newest_first("*"), 1):
            size += length
            if old != path and (size > MOST_BYTES or count > MOST_FILES):
                old.unlink(missing_ok=True)

    def of_release(self, number: int) -> list[Path]:
        return [path for path, _ in self._newest_first(f"{number}-*.parquet")]

    def releases(self) -> set[int]:
        return {int(path.name.partition("-")[0]) for path in self.folder.glob("[0-9]*-*.parquet")}

    def _newest_first(self, pattern: str) -> Iterator[tuple[Path, int]]:
        found = []
        for path in self.folder.glob(pattern):
            with suppress(FileNotFoundError):  # Another prediction has just removed it.
                found.append((path, path.stat()))
        found.sort(key=lambda pair: pair[1].st_mtime_ns, reverse=True)
        return ((path, stat.st_size) for path, stat in found)
