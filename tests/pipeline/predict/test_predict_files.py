"""Rows go in and come out unchanged, whatever the two formats."""

import csv
import gzip
import json
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.inputs import Inputs
from xtrain_dagster.pipeline.predict.output import check_size, is_among, write_output
from xtrain_dagster.pipeline.predict.writers.rows import OutputRow, Rows
from xtrain_dagster.pipeline.predict.writers.table import WRITERS
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.predict import FORMATS
from xtrain_dagster.stages.data.parse import as_object
from xtrain_dagster.stages.data.readers import escapes
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.sources.pinned import SourceFile
from xtrain_dagster.store.store import Store

ADDED = {"prediction": "fruit", "confidence": 0.5, "release": 1, "error": None}
TEXTS = [
    *("=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", "'=1", "'tis", "-5", "+4.5e3", "-", "007"),
    *("#N/A", "bell\x07", "_x000D_", "a\r\nb\rc\nd", ' "quoted", ; ', "Größe 日本語 🙂", "\uffff"),
    "12345678901234567890",
    "🙂\x01" * 9000 + "=end",
]


def rows_in(path, columns=(), **hints):
    store = Store(path.parent / "store")
    file = SourceFile(name=path.name, location=str(path), digest=store.digests([path])[0])
    return list(Inputs(str(path), (file,), Hints(columns=columns, **hints), store))


def write(path, rows, schema=None):
    names = [*dict.fromkeys(name for row in rows for name in row), *ADDED]
    return write_output(path, Rows(names, lambda: (OutputRow(r | ADDED, schema) for r in rows)))


def convert(source, suffix):
    rows, out = rows_in(source), source.with_name(f"out{suffix}")
    write(out, [row.values for row in rows], rows[0].schema)
    return out


def file_of(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def test_each_format_that_a_recipe_accepts_has_a_writer():
    assert {*WRITERS} == {*FORMATS}


@pytest.mark.parametrize("suffix", [*FORMATS, ".csv.gz", ".jsonl.zst"])
def test_any_text_reads_back_as_it_was_and_the_bytes_never_vary(tmp_path, monkeypatch, suffix):
    out, rows = tmp_path / f"out{suffix}", [{"prompt": text, "=id": text} for text in TEXTS]
    write(out, rows)
    first = out.read_bytes()
    with out.open("rb", buffering=0) as file:
        records = [as_object(record) for _, record in read_records(file, out.name, Hints())]
    assert [(each["prompt"], each["=id"]) for each in records] == [(t, t) for t in TEXTS]
    assert [row.record["prompt"] for row in rows_in(out)] == TEXTS
    monkeypatch.setattr("time.time", lambda: 2e9)
    write(out, rows)
    assert out.read_bytes() == first


@given(st.text("'=+-@\t\r5.e_x0D", max_size=10))
def test_escapes_are_undone_exactly(text):
    assert escapes.unguarded(escapes.guarded(text)) == text
    assert not escapes.is_formula(escapes.guarded(text))
    assert escapes.unescaped(escapes.escaped(text)) == text


def test_a_csv_has_no_formula_and_keeps_its_numbers(tmp_path):
    write(out := tmp_path / "out.csv", [{"a": a} for a in ("=1+1", "-2+3", "-5", -5, "-1,5", "é")])
    assert out.read_bytes().startswith(b"\xef\xbb\xbfa,prediction,confidence,release,error\r\n")
    cells = [row[0] for row in csv.reader(out.read_text("utf-8").splitlines()[1:])]
    assert cells == ["'=1+1", "'-2+3", "-5", "-5", "-1,5", "é"]


def test_an_apostrophe_stays_in_any_other_csv(tmp_path):
    (row,) = rows_in(file_of(tmp_path, "a.csv", "prompt,id\n'-ing' is a suffix,1\n"))
    assert row.record["prompt"] == "'-ing' is a suffix"


def test_a_workbook_has_text_where_excel_would_compute_or_round(tmp_path):
    values = ["=1+1", "#N/A", "007", 2**63, -5, 1.5, True, "x" * 40_000]
    (notice,) = write(out := tmp_path / "out.xlsx", [{"a": each} for each in values])
    sheet = openpyxl.load_workbook(out).active
    assert [(cell.data_type, cell.value) for cell in sheet["A"][1:]] == [
        *(("s", "=1+1"), ("s", "#N/A"), ("s", "007"), ("s", "9223372036854775808")),
        *(("n", -5), ("n", 1.5), ("b", True), ("s", "x" * 32_767)),
    ]
    assert (sheet["F1"].value, sheet["F9"].value) == ("a (part 2)", "x" * 7233)
    assert "a (part 2)" in notice


def test_a_workbooks_numbers_and_dates_stay_what_they_are(tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt", "day", "zip"], ["hi", datetime(2024, 2, 1), 501], ["#N/A", None, 2]):
        book.active.append(row)
    book.active["C2"].number_format = "00000"
    book.save(source := tmp_path / "in.xlsx")
    good, bad = rows_in(source)
    assert (good.values["zip"], bad.values["zip"]) == ("00501", "2")
    assert "shows #N/A" in bad.record["prompt"].cause
    sheet = openpyxl.load_workbook(convert(source, ".xlsx")).active
    assert (sheet["B2"].value, sheet["C2"].value) == (datetime(2024, 2, 1), 501)
    assert sheet["C2"].number_format == "00000"


def test_a_sheet_holds_one_row_fewer_than_its_limit(tmp_path):
    check_size(tmp_path / "a.xlsx", 1_048_575, 5)
    with pytest.raises(UsageError, match="1,048,575 rows"):
        check_size(tmp_path / "a.xlsx", 1_048_576, 5)


def test_json_keeps_its_spelling_and_a_malformed_line_its_text(tmp_path):
    good = '{"prompt": "a", "n": 1.50, "id": 123456789012345678901, "m": {"k": [null, 1e400]}'
    source = file_of(tmp_path, "in.jsonl", f'{good}}}\n{{"prompt": oops\n')
    first, second = convert(source, ".jsonl").read_text().splitlines()
    assert first.startswith(good)
    assert json.loads(second)["raw_line"] == '{"prompt": oops'


def test_parquet_keeps_its_types_and_nulls(tmp_path):
    table = pa.table(
        {
            "prompt": pa.array(["a", "b"]).dictionary_encode(),
            "small": pa.array([1, None], pa.int8()),
            "at": pa.array([1_700_000_000_123_456_789, 0], pa.timestamp("ns", "UTC")),
            "day": [date(2024, 2, 1), None],
            "price": [Decimal("1.50"), Decimal("-5.00")],
            "nested": [{"a": 1, "b": None}, {"a": None, "b": ["x"]}],
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "blob": [b"\xff", b""],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet")
    out = pq.read_table(convert(source, ".parquet"))
    assert out.select(table.column_names).equals(pq.read_table(source))
    first = json.loads(convert(source, ".jsonl").read_text().splitlines()[0])
    assert (first["day"], first["price"]) == ("2024-02-01", 1.5)
    assert (first["nested"], first["blob"]) == ({"a": 1, "b": None}, "/w==")


def test_json_in_parquet_gets_a_type_only_where_it_holds_every_value(tmp_path, monkeypatch):
    monkeypatch.setattr("xtrain_dagster.pipeline.predict.writers.parquet.GROUP_ROWS", 1)
    rows = [
        {"n": 1, "id": 2**60 + 1, "mixed": True, "nested": {"a": 1}, "empty": {}},
        {"n": 1.5, "id": 0.5, "mixed": 2.5, "nested": {"b": "x"}, "late": "007"},
    ]
    assert len(write(out := tmp_path / "out.parquet", rows)) == 3
    assert pq.read_table(out).drop_columns([*ADDED]).to_pydict() == {
        "n": [1, 1.5],
        "id": [str(2**60 + 1), "0.5"],
        "mixed": ["true", "2.5"],
        "nested": [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        "empty": ["{}", None],
        "late": [None, "007"],
    }


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "prompt\nx\n\nprompt\n\n", [{"prompt": t} for t in ("x", "", "prompt")]),
        ("a.csv", "id,prompt\n\n,\n1,x\n", [{"id": "", "prompt": ""}, {"id": "1", "prompt": "x"}]),
        ("a.csv", "id,prompt\n1,x,y\n", [{"id": "1", "prompt": "x", "column 3": "y"}]),
        (
            "a.csv",
            ",n,prompt,n\n0,a,x,b\n",
            [{"": "0", "n": "a", "prompt": "x", "n (column 4)": "b"}],
        ),
        (
            "a.csv.gz",
            gzip.compress("id;prompt\n01;é\n".encode("utf-16")),
            [{"id": "01", "prompt": "é"}],
        ),
        ("a.txt", "no stop\n- nor here\n", [{"text": "no stop"}, {"text": "- nor here"}]),
        ("a.txt", "one\ntwo\n\nthree\n", [{"text": "one\ntwo"}, {"text": "three"}]),
        ("a.json", '["x", "y"]', [{"text": "x"}, {"text": "y"}]),
    ],
    ids=range(8),
)
def test_no_row_and_no_cell_is_left_out(tmp_path, name, content, expected):
    assert [row.values for row in rows_in(file_of(tmp_path, name, content))] == expected


def test_a_cell_keeps_its_line_ends_and_is_asked_as_training_reads_it(tmp_path):
    (row,) = rows_in(file_of(tmp_path, "a.csv", 'id,prompt\r\n1,"a\r\nb"\r\n'))
    assert (row.values["prompt"], row.record["prompt"]) == ("a\r\nb", "a\nb")


TICKETS = "1,a,Incident,Network\n2,b,Question,System\n3,c,Incident,Network\n"


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", f"id,body,type,area\n{TICKETS}", "body", ["a", "b", "c"]),
        ("a.csv", f"id,prompt,type,area\n{TICKETS}", "prompt", ["a", "b", "c"]),
        ("a.csv", f"id,note,type,area\n{TICKETS}", "note", ["a", "b", "c"]),
        ("a.csv", f"Body\n\nid,body,type,area\n{TICKETS}", "body", ["a", "b", "c"]),
        ("a.csv", ",body,type\n0,a,Incident\n1,b,Question\n", "body", ["a", "b"]),
        ("a.txt", 'id\tbody\r\n1\ta\r\n2\t"b\nc"\r\n'.encode("utf-16"), "body", ["a", "b\nc"]),
        ("a.txt", "id\tnote\n1\ta\n", "note", ["a"]),
        ("a.txt", "body\na, b\n", "body", ["a, b"]),
        ("a.txt", "Hi, question\nb\n", "text", ["Hi, question", "b"]),
        ("a.tsv", "body\nHello, a\nb\n", "body", ["Hello, a", "b"]),
        ("a.csv", 'body\r\nHallo, a\r\n"b; c"\r\n', "body", ["Hallo, a", "b; c"]),
        ("a.csv", 'a\nThanks; b\n"Hi, c"\nd | e\n', "0", ["a", "Thanks; b", "Hi, c", "d | e"]),
        ("a.csv", "Hello, a\nb\nHi, c\n", "0", ["Hello, a", "b", "Hi, c"]),
        ("a.csv", "a\nb,x\nc,y\n", "0", ["a", "b", "c"]),
        ("a.jsonl", '{"prompt": "a", "items": ["pen", "ink"]}\n', "prompt", ["a"]),
        ("a.json", '{"items": [{"body": "a"}]}', "body", ["a"]),
    ],
    ids=range(16),
)
def test_a_file_without_answers_gives_each_question_whole(
    tmp_path, name, content, column, expected
):
    columns = (column,) if column in ("body", "0") else ()
    rows = rows_in(file_of(tmp_path, name, content), columns)
    assert [row.record[column] for row in rows] == expected


def test_no_question_is_cut_at_a_comma_where_there_is_no_header(tmp_path):
    *_, last = rows_in(file_of(tmp_path, "a.csv", "a,x\nb,y\nHi, c,z\n"), ("0",))
    assert "3 cells under 2 columns" in str(last.record)
    with pytest.raises(UsageError, match="one column or more"):
        rows_in(file_of(tmp_path, "b.csv", "Hello, a\nHi, b\n"), ("0",))


def test_a_stray_blank_line_joins_no_queries(tmp_path):
    rows = rows_in(file_of(tmp_path, "a.txt", "a\nb\nc\n\nd\ne\n"), one_line_rows=True)
    assert [row.record["text"] for row in rows] == [*"abcde"]
    wrapped = "word " * 14 + "\nend."
    rows = rows_in(file_of(tmp_path, "b.txt", f"{wrapped}\n\n{wrapped}\n"), one_line_rows=True)
    assert [row.record["text"] for row in rows] == [wrapped, wrapped]


def test_a_nameless_column_keeps_its_place(tmp_path):
    (row,) = rows_in(file_of(tmp_path, "a.csv", "id,,prompt,\n1,,a,\n"))
    assert [*row.values] == ["id", "column 2", "prompt"]


def test_a_sheet_or_split_is_taken_by_its_very_name_or_refused(tmp_path):
    book, titles = openpyxl.Workbook(), ["Sheet1 (2)", "Q1+Q2", "5%"]
    for title in titles:
        (sheet := book.create_sheet(title)).append(["body", "answer"][: 1 + (title == "5%")])
        sheet.append([title])
    book.save(sheets := tmp_path / "a.xlsx")
    splits = file_of(tmp_path, "a.json", json.dumps({t: [{"body": t}] for t in (*titles, "data")}))
    assert [row.record["body"] for row in rows_in(sheets, ("body",))] == titles
    for path in (sheets, splits):
        for title in titles:
            assert [row.record["body"] for row in rows_in(path, ("body",), part=title)] == [title]
    for path in (sheets, splits, file_of(tmp_path, "a.csv", "body\na\n")):
        with pytest.raises(UsageError, match=r"it has no .*Janury"):
            rows_in(path, ("body",), part="Janury")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *((path, True) for path in ("../data", "../data/*.csv", "../data/**/*.csv", "../d*")),
        ("data/*.csv", True),
        *((path, False) for path in ("../data/*.jsonl", "../data/*/*.csv", "../data/t.csv")),
    ],
)
def test_an_output_is_found_among_the_files_of_a_glob(tmp_path, monkeypatch, path, expected):
    monkeypatch.chdir(tmp_path)
    for folder in ("recipes", "data"):
        (tmp_path / folder).mkdir(exist_ok=True)
    file = RecipeFile.model_construct(name="x", path=tmp_path / "recipes" / "x.yaml")
    assert is_among(tmp_path / "recipes/../data/routed.csv", path, file) is expected
