"""One reading of all the rows before the model loads: their number, and their columns."""

from dataclasses import dataclass, replace
from itertools import groupby

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.inputs import RAW_LINE, InputRow, Inputs
from xtrain_dagster.pipeline.predict.questions import Questions
from xtrain_dagster.pipeline.predict.shown_columns import ASKING
from xtrain_dagster.pipeline.predict.stand_ins import NoColumnError
from xtrain_dagster.stages.data.values import BadRowError, EmptyRowError, column_name

ADDED = ("prediction", "confidence", "release", "error")
MOST_SHOWN = 12


@dataclass(frozen=True)
class Survey:
    rows: int
    names: dict[str, str]
    """Each column's name in the output, in the order in which they first appear."""
    paragraphs: bool = False
    """Whether a row of plain text has several lines."""


def survey(inputs: Inputs, questions: Questions, column_option: str) -> Survey:
    """Refuses a file in which no row can be asked. `column_option` is for that message."""
    count, names = 0, dict[str, None]()
    headers: dict[str, None] = {}
    types: list[str] = []
    paragraphs = False
    hints = replace(
        inputs.hints,
        header_is=lambda found: headers.update(dict.fromkeys(found)),
        read_as=types.append,
    )
    for file, rows in groupby(replace(inputs, hints=hints), lambda row: row.file):
        own, fault, is_readable = dict[str, None](), None, False
        for row in rows:
            count += 1
            own.update(dict.fromkeys(row.values))
            if types[-1] == ".txt" and not hints.whole_documents:
                paragraphs = paragraphs or "\n" in row.values["text"]
            if not is_readable:
                cause = _fault(row, questions)
                fault, is_readable = fault or cause, cause is None
        if cause := _missing_part(own, questions) if is_readable else fault:
            shown = ", ".join([name for name in own if name != RAW_LINE][:MOST_SHOWN]) or "none"
            raise UsageError(
                f"{file}: no row can be asked as the release was tested: {cause}. Its columns: "
                f"{shown}. Name the one that holds the text with {column_option}."
            )
        names.update(own)
    return Survey(count, _apart_from_added(list(names or headers)), paragraphs)


def _fault(row: InputRow, questions: Questions) -> str | None:
    try:
        questions.of(row.record)
    except EmptyRowError:
        return None  # The column is there.
    except NoColumnError as error:
        wanted = [name for ours, name in questions.columns.items() if ours in ASKING]
        if wanted and not (questions.column or questions.trained.transform):
            return f"it has no column {' or '.join(wanted)} (data.columns)"
        return str(error)
    except BadRowError as error:
        return f"on line {row.line}, {str(error).rstrip('.')}"
    return None


def _missing_part(names: dict[str, None], questions: Questions) -> str | None:
    """With a subject and no body, each row would be asked half of its question."""
    if questions.column or questions.trained.transform:
        return None
    present = set(map(column_name, names))
    parts = [name for ours, name in questions.columns.items() if ours in ("prompt", "input")]
    missing = [name for name in parts if column_name(name) not in present]
    if len(parts) == 2 and len(missing) == 1 and not missing[0].isdecimal():
        return f"it has no column {missing[0]} (data.columns)"
    return None


def _apart_from_added(names: list[str]) -> dict[str, str]:
    """The input's column gives way, so that `prediction` is never an earlier release's."""
    taken, renamed = set(map(column_name, (*names, *ADDED))), {}
    for name in names:
        new = name
        if column_name(name) in ADDED:
            while column_name(new) in taken:
                new = f"input_{new}"
            taken.add(column_name(new))
        renamed[name] = new
    return renamed
