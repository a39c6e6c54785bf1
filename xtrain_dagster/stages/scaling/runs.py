"""What a law is fitted to: a study's completed experiments, or runs from a file."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.values import (
    BadFileError,
    BadRowError,
    as_text,
    column_name,
    parse_json,
)
from xtrain_dagster.stages.scaling.ledger import StudyRecord
from xtrain_dagster.stages.scaling.status import Completed, Submission

COLUMNS = ("parameters", "compute_budget", "final_loss")
NO_LOSS = ("", "nan", "inf", "infinity", "null", "none", "n/a", "#n/a", "na")
LARGEST = 1e40


class Point(Record):
    parameters: float
    compute_budget: float
    final_loss: float
    tokens: float


def comparable(record: StudyRecord) -> list[tuple[Submission, Completed]]:
    """Losses are per token, so these are the completed experiments of the commonest vocabulary."""
    by_vocabulary: dict[int, list[tuple[Submission, Completed]]] = {}
    for each in record.experiments:
        if isinstance(each.status, Completed):
            size = each.training_config.architecture_config.vocab_size
            by_vocabulary.setdefault(size, []).append((each, each.status))
    return max(by_vocabulary.values(), key=len, default=[])


def study_points(record: StudyRecord) -> tuple[list[Point], list[str]]:
    points = [
        Point(
            parameters=each.training_config.parameters,
            compute_budget=each.compute_budget,
            final_loss=status.val_losses[-1],
            tokens=each.training_config.total_train_tokens,
        )
        for each, status in comparable(record)
    ]
    completed, warnings = sum(isinstance(e.status, Completed) for e in record.experiments), []
    if others := completed - len(points):
        warnings.append(f"Experiments left out, because they have another vocab_size: {others}.")
    if unfinished := len(record.experiments) - completed:
        warnings.append(f"Experiments left out, because they did not complete: {unfinished}.")
    return points, warnings


def read_points(path: Path) -> tuple[list[Point], list[str]]:
    """From any file that the data stages read. `tokens` is C / 6N unless it has a column."""
    points, skipped, line = [], [], 0
    try:
        with path.open("rb", buffering=0) as file:
            for line, record in read_records(file, path.name, Hints("runs", (*COLUMNS, "tokens"))):
                if point := _point(record):
                    points.append(point)
                else:
                    skipped.append(line)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the runs: {error.strerror}.") from None
    except BadFileError as error:
        raise UsageError(error.at(str(path))) from None
    except BadRowError as error:
        raise UsageError(f"{path}:{line}: {error}.") from None
    if not skipped:
        return points, []
    return points, [f"{path}:{skipped[0]}: runs left out for having no loss: {len(skipped)}."]


def _point(record: Any) -> Point | None:
    if isinstance(record, BadRowError):
        raise record
    record = parse_json(record) if isinstance(record, str) else record
    if not isinstance(record, Mapping):
        raise BadRowError(f"a run should be an object with {', '.join(COLUMNS)}")
    cells = {column_name(name): value for name, value in record.items()}
    if missing := [name for name in COLUMNS if name not in cells]:
        raise BadRowError(f"it has no column {missing[0]}. A run needs {', '.join(COLUMNS)}")
    if as_text(cells["final_loss"]).strip().lower() in NO_LOSS:
        return None
    size, flops, loss = (_number(name, cells[name]) for name in COLUMNS)
    given = as_text(cells.get("tokens")).strip()
    tokens = _number("tokens", cells["tokens"]) if given else flops / 6 / size
    if tokens < 1:
        raise BadRowError("it has less than one token. compute_budget is in FLOPs: 6·N·D")
    return Point(parameters=size, compute_budget=flops, final_loss=loss, tokens=tokens)


def _number(name: str, value: Any) -> float:
    text = typed = as_text(value).strip().lstrip("'")
    if isinstance(value, str):  # A cell, spelt as its spreadsheet's language has it.
        is_count = name != "final_loss"
        if is_count and re.fullmatch(r"\d{1,3}\.\d{3}", text):
            raise BadRowError(f"{name} is {text}, which may mean thousands. Write all its digits")
        grouped = re.fullmatch(r"(\d{1,3}([,.' \xa0\u202f])\d{3}(?:\2\d{3})*)([.,]\d+)?", text)
        if grouped and is_count:
            text = re.sub(r"\D", "", grouped[1]) + (grouped[3] or "")
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1 / LARGEST < number < LARGEST:
        raise BadRowError(f"{name} should be a positive number, not {typed!r:.40}")
    return number
