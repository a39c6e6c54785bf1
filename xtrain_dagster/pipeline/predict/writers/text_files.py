"""CSV, TSV, JSON Lines and JSON."""

import codecs
import csv
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from xtrain_dagster.pipeline.predict.writers.rows import Rows, json_of, text_of
from xtrain_dagster.stages.data.readers.escapes import guarded


def write_csv(file: BinaryIO, rows: Rows, delimiter: str = ",") -> list[str]:
    def lines() -> Iterator[list[str]]:
        return ([*map(text_of, cells)] for cells in chain([rows.names], rows.cells()))

    # Excel needs the mark to take the file for UTF-8, and some other readers trip over it.
    if not all(cell.isascii() for cells in lines() for cell in cells):
        file.write(codecs.BOM_UTF8)
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter=delimiter)
    writer.writerows(map(guarded, cells) for cells in lines())
    return []


def write_tsv(file: BinaryIO, rows: Rows) -> list[str]:
    return write_csv(file, rows, "\t")


def write_json_lines(file: BinaryIO, rows: Rows) -> list[str]:
    for row in rows.read():
        file.write(f"{json_of(row.values)}\n".encode())
    return []


def write_json(file: BinaryIO, rows: Rows) -> list[str]:
    file.write(b"[")
    for number, row in enumerate(rows.read()):
        file.write(f"{',' if number else ''}\n{json_of(row.values)}".encode())
    file.write(b"\n]\n")
    return []
