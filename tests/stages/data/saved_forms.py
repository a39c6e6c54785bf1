"""The same rows in every file type, and as people really save them."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def cells(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(cells(rows))
    return text.getvalue()


def workbook(lines):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for line in lines:
        book.active.append(line)
    book.save(content)
    return content.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), content, row_group_size=7)
    return content.getvalue()


def arrow(rows, open_writer):
    content, columns = io.BytesIO(), pa.Table.from_pylist(rows)
    with open_writer(content, columns.schema) as writer:
        writer.write_table(columns)
    return content.getvalue()


def shouted(rows):
    return [{f" {name.upper()} ": value for name, value in row.items()} for row in rows]


TEXTS = {
    "rows.jsonl": jsonl,
    "blank lines.jsonl": lambda rows: "\n" + jsonl(rows).replace("}\n", "}\n \n"),
    "no last newline.jsonl": lambda rows: jsonl(rows)[:-1],
    "upper case.JSONL": lambda rows: jsonl(shouted(rows)),
    "lines.json": jsonl,
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "array.jsonl": lambda rows: json.dumps(rows, ensure_ascii=False, indent=2),
    "splits.json": lambda rows: json.dumps({"test": rows[:1], "train": rows}, ensure_ascii=False),
    "fenced.jsonl": lambda rows: f"```jsonl\n{jsonl(rows)}```\n",
    "fenced.json": lambda rows: f"```json\n{json.dumps(rows, indent=1)}\n```",
    "rows.csv": table,
    "fenced.csv": lambda rows: f"```csv\n{table(rows)}```\n",
    "quoted.csv": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda rows: table(rows, ";"),
    "excel's note.csv": lambda rows: "sep=;\n" + table(rows, ";"),
    "title.csv": lambda rows: "Tickets, March\nExported today,\n,\n" + table(rows),
    "empty rows.csv": lambda rows: table(rows[:1]) + ",\n\n" + table(rows[1:]) * bool(rows[1:]),
    "upper case.CSV": lambda rows: table(shouted(rows)),
    "rows.tsv": lambda rows: table(rows, "\t"),
}
BINARIES = {
    "rows.parquet": parquet,
    "rows.arrow": lambda rows: arrow(rows, pa.ipc.new_file),
    "stream.arrow": lambda rows: arrow(rows, pa.ipc.new_stream),
    "rows.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "rows.csv.zst": lambda rows: pa.compress(table(rows).encode(), "zstd", asbytes=True),
    "rows.parquet.gz": lambda rows: gzip.compress(parquet(rows)),
}
WORKBOOKS = {
    "rows.xlsx": lambda rows: workbook(cells(rows)),
    "title.xlsx": lambda rows: workbook([["Tickets"], [], *cells(shouted(rows)), []]),
}
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
