import csv
import zipfile
from pathlib import Path

import pytest

from tests.apps.init.test_init import PAIRS, init, refusal, table
from tests.families.build import build_family
from tests.product import run_here, xtrain_json
from tests.stages.data.rig import assistant, user
from tests.stages.data.test_workbooks import book_of, saved
from tests.stages.data.vendor_rows import completion
from tests.tiny import shared_data, write_jsonl
from xtrain_dagster.cli.main import main

QUESTIONS = [f"How do I return the {n} parcels that came late?" for n in range(40)]


def numbered(name, numbers, pairs=PAIRS, file="tickets.csv"):
    rows = [(number, *pair) for number, pair in zip(numbers, pairs, strict=False)]
    return table([name, "Frage", "Thema"], rows, file)


def test_it_says_what_it_read_and_shows_a_row_with_its_trained_part(capsys, tiny_model):
    rows = [(f"T-{n}", f"{q}\x1b[2J", f"agent {n % 3}", a) for n, (q, a) in enumerate(PAIRS)]
    file = table(
        ["ticket_id", "message", "agent\x1b", "team"], [*rows, ("T-a", "q", "agent 1", "")]
    )
    assert main(["init", file, "--model", str(tiny_model)]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[1:7] == [
        "  Read      tickets.csv: CSV",
        "  Format    columns",
        "  Data      200 conversation rows, not counting 1 empty",
        "  Used      message (as input), team (as output)",
        "  Left out  agent?",
        "  Id        ticket_id",
    ]
    assert f"⟦{PAIRS[0][1]}" in printed.replace("⟦ ", "⟦")
    assert "\x1b" not in printed


def test_the_row_is_the_one_that_the_run_trains_on(capsys, tmp_path):
    model = build_family(tmp_path / "thinker", "qwen3")
    printed, recipe = init(capsys, numbered("ticket_id", range(200)), "--model", model)
    assert recipe.model.chat_template_kwargs == {"enable_thinking": False}
    (row,) = printed["row"]
    assert [each["text"] for each in row["pieces"] if each["trained"]] == [
        f"{PAIRS[0][1]}<|im_end|>"
    ]
    whole = ["--id", row["id"], "--set", "data.test_split=0.005"]
    assert xtrain_json(capsys, "data", "show", "tickets", *whole)[1]["rows"] == [row]


def test_thinking_stays_on_for_rows_that_show_it(capsys):
    file = table(["q", "a"], [(q, f"<think>Hm.</think>{a}") for q, a in PAIRS])
    assert init(capsys, file, "--model", "Qwen/Qwen3-4B")[1].model.chat_template_kwargs == {}


def test_rows_are_no_longer_than_the_model_takes(capsys, tmp_path):
    model = build_family(tmp_path / "short", "gpt2", max_position_embeddings=96)
    assert init(capsys, table(["q", "a"]), "--model", model)[1].data.seq_len == 96


def test_without_the_model_it_writes_the_recipe_and_says_so(capsys):
    assert main(["init", table(["q", "a"])]) == 0
    assert "No row is shown, for want of the model" in capsys.readouterr().err
    assert Path("recipes/tickets.yaml").exists()


def test_a_sheet_that_is_not_read_is_named_by_init_and_by_each_run(capsys, tiny_model):
    book = book_of(rows=[["question", "answer"], *PAIRS], old=[["question", "answer"], ["a", "b"]])
    book["old"].sheet_state = "hidden"
    Path("tickets.xlsx").write_bytes(saved(book))
    notice = "Not read: the sheet 'old' (hidden) in tickets.xlsx."
    assert main(["init", "tickets.xlsx", "--model", str(tiny_model)]) == 0
    assert notice in capsys.readouterr().err
    for changes in ({}, {"data.max_invalid_fraction": 0.3}):  # The second has it parsed already.
        stages = run_here("tickets", to="source_rows", overrides=changes).stages
        assert notice in stages["source_rows"].notices


def said(role, text):
    return {"role": role, "parts": [{"text": text}]}


def bare(turn):
    return turn | {"content": [{"text": turn["content"]}]}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (lambda q, a: {"messages": [user(q), assistant(a)]}, "OpenAI"),
        (lambda q, a: {"messages": [bare(user(q)), bare(assistant(a))]}, "Bedrock"),
        (lambda q, a: {"contents": [said("user", q), said("model", a)]}, "Gemini"),
        (lambda q, a: {"messages": [user(q)], "reference_answer": a}, "reference_answer"),
    ],
)
def test_a_vendors_format_is_named_with_what_is_left_out(capsys, tmp_path, row, name):
    file = write_jsonl(tmp_path / "rows.jsonl", [row(q, a) | {"rater": "x"} for q, a in PAIRS])
    printed, recipe = init(capsys, file)
    assert name in printed["formats"][0]
    assert (printed["rows"], printed["left_out"], recipe.data.columns) == (200, ["rater"], {})
    assert printed["metric"] == "exact_match"


def test_real_queries_are_not_taken_for_documents(capsys):
    with shared_data("banking77/train.csv").open() as file:
        queries = [row[:1] for row in csv.reader(file)][1::20]
    printed, _ = init(capsys, table(["text"], queries))
    assert (printed["generate"], printed["waiting"]) == ("answers", len(queries))


def test_documents_get_cpt_and_so_do_questions_if_asked(capsys):
    answer = "Take them to any post office within thirty days, and we pay the postage for you."
    Path("faq.txt").write_text(
        "\n".join(f"{q}\n{answer} See note {n}." for n, q in enumerate(QUESTIONS))
    )
    printed, _ = init(capsys, "faq.txt")
    assert (printed["method"], printed["rows"]) == ("cpt", 80)
    Path("asked.txt").write_text("\n".join(QUESTIONS))
    assert init(capsys, "asked.txt", "--method", "cpt")[0]["rows"] == 40


@pytest.mark.parametrize(
    "name",
    [
        "ticket_id",
        "Ticket ID",
        "ticketId",
        "TICKETID",
        "id_ticket",
        "Ticket #",
        "Case No.",
        "id",
        "ticket",
    ],
)
def test_an_id_is_found_in_any_spelling_and_is_not_learnt(capsys, name):
    data = init(capsys, numbered(name, range(5000, 9000, 7)))[1].data
    assert (data.id_column, data.columns) == (name, {"input": "Frage", "output": "Thema"})


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("customer_id", range(5000, 5200)),
        ("categoryid", [n % 3 for n in range(200)]),
        ("thread_id", [*range(5000, 5199), 5000]),
        ("id", range(1, 201)),
        ("Unnamed: 0", range(3, 600, 3)),
        ("Lfd", range(1, 201)),
    ],
)
def test_an_id_that_would_lose_rows_is_not_taken(capsys, name, numbers):
    data = init(capsys, numbered(name, numbers))[1].data
    assert (data.id_column, data.columns) == (None, {"input": "Frage", "output": "Thema"})


@pytest.mark.parametrize(
    ("later", "id_column"),
    [
        ([(PAIRS[0][0], "corrected"), *PAIRS[1:]], "ticket_id"),
        (PAIRS[100:], None),
        ([(q, f"not {a}") for q, a in PAIRS[:100]], None),
    ],
    ids=["exported again", "numbered anew", "another source"],
)
def test_an_id_repeats_only_for_a_rows_later_version(capsys, monkeypatch, later, id_column):
    monkeypatch.setattr("xtrain_dagster.apps.init.sample.SAMPLE_SIZE", 60)
    numbered("ticket_id", range(100), file="tickets/1.csv")
    numbered("ticket_id", range(200), later, "tickets/2.csv")
    assert init(capsys, "tickets")[1].data.id_column == id_column


def test_an_id_that_one_export_lacks_is_not_taken(capsys):
    numbered("ticket_id", range(100), file="tickets/1.csv")
    table(["Frage", "Thema"], PAIRS[100:], "tickets/2.csv")
    printed, recipe = init(capsys, "tickets")
    assert (recipe.data.id_column, printed["rows"]) == (None, 200)


OTHER_FILES = {
    "x.db": b"SQLite format 3\0" + bytes(100),
    "x.xls": b"\xd0\xcf\x11\xe0" + bytes(100),
    "x.csv": b"<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "x.yaml": b"- question: a\n  answer: b\n",
    "x.png": b"\x89PNG\r\n\x1a\n" + bytes(100),
}
ZIPS = {"x.ods": "content.xml", "x.zip": "rows.csv"}
ADDRESSES = [
    "sqlite:///x.db",
    "postgresql+psycopg://me:s3cret@127.0.0.1/shop",
    "http://127.0.0.1:9/spreadsheets/d/1a-B/edit?usp=sharing#gid=0",
]


@pytest.mark.parametrize("data", [*OTHER_FILES, *ZIPS, *ADDRESSES])
def test_what_cannot_be_read_is_told_what_can(capsys, data):
    if data in OTHER_FILES:
        Path(data).write_bytes(OTHER_FILES[data])
    if data in ZIPS:
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr(ZIPS[data], "a")
    message = refusal(capsys, data)
    assert "reads JSONL, JSON, CSV, TSV, Parquet, Arrow, xlsx" in message
    assert "s3cret" not in message


@pytest.mark.parametrize(("name", "what"), [("x.pdf", "a PDF"), ("x.docx", "a Word file")])
def test_a_damaged_document_is_named(capsys, name, what):
    Path(name).write_bytes(b"%PDF-1.4\n" if what == "a PDF" else b"PK\x03\x04")
    assert f"{name}: cannot be read as {what}" in refusal(capsys, name)


def test_a_bad_slice_is_refused_in_a_sentence(capsys):
    assert refusal(capsys, "hf:acme/rows", "--split", "train[:x]").startswith("--split: ")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda q, a: {"custom_id": q, "response": completion(assistant(a))}, "without its req"),
        (lambda q, a: {"segments": [{"label": True, "text": f"<s>{q}"}]}, "in a chat template"),
        (lambda q, a: {"input_ids": [*q.encode()], "labels": [*a.encode()]}, "not token ids"),
    ],
)
def test_structures_that_cannot_be_read_are_not_taken_for_text(capsys, write, cause):
    write_jsonl(Path("a.jsonl"), [write(*pair) for pair in PAIRS])
    assert cause in refusal(capsys, "a.jsonl")


def test_a_mistyped_column_is_not_stood_in_for(capsys):
    file = table(["question", "answer", "better"], [(q, a, a.upper()) for q, a in PAIRS])
    assert "no column beter" in refusal(capsys, file, "--input", "question", "--output", "beter")


def test_a_first_row_with_the_label_question_is_a_row(capsys):
    rows = [(f"it broke {n} times today", ("question", "bug")[n % 2]) for n in range(200)]
    printed, recipe = init(capsys, table(None, rows))
    assert (recipe.data.columns, printed["rows"]) == ({"input": "0", "output": "1"}, 200)
