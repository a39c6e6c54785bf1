"""Which writer an output's name asks for."""

from collections.abc import Callable
from typing import BinaryIO

from xtrain_dagster.base.table import Table
from xtrain_dagster.pipeline.predict.writers.rows import Rows

Writer = Callable[[BinaryIO, Rows], list[str]]
"""Gives notices. The same rows must give the same bytes."""

WRITERS: Table[Writer] = Table(
    __package__,
    {
        ".csv": "text_files:write_csv",
        ".tsv": "text_files:write_tsv",
        ".jsonl": "text_files:write_json_lines",
        ".ndjson": "text_files:write_json_lines",
        ".json": "text_files:write_json",
        ".parquet": "parquet:write_parquet",
        ".xlsx": "workbook:write_xlsx",
    },
)
