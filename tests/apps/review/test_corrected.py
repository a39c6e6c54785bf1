"""Files that `predict` wrote, corrected by a person."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest

import xtrain_dagster
from tests.apps.review.desk import filled, said, save, workbook_rows
from tests.tiny import TOPICS
from xtrain_dagster.apps.review import prompts
from xtrain_dagster.pipeline.predict import notes, run
from xtrain_dagster.pipeline.predict.saved_cells import imprint_of
from xtrain_dagster.pipeline.predict.trained import TrainedOn
from xtrain_dagster.stages.data.wording import fingerprint

TEXTS = ["=1+1 plum", "secret saw\nwet", "otter 🙂 日本", "007", "", "old goat"]


def predicted(name="in.csv", **options):
    save([{"id": n, "body": text, "error": "none"} for n, text in enumerate(TEXTS)], name)
    result = xtrain_dagster.predict("tiny", name, "out.xlsx", input_column="body", **options)
    return workbook_rows(result.output)


def other(row):
    return next(label for label in TOPICS if label != row["prediction"])


def test_only_a_changed_prediction_is_feedback_however_the_file_is_saved(desk):
    desk.hold_to(labels=tuple(TOPICS), system_prompt="big")
    rows = predicted()
    assert desk.read("out.xlsx") == (0, 0, 0)
    (note,) = desk.home.traffic.rglob("*.parquet")
    assert b"secret" not in note.read_bytes()
    back = [row | {"prediction": other(row)} for row in rows[:2]] + rows[2:]
    back[3] = back[3] | {"body": 7}
    back[5] = back[5] | {"prediction": f" {rows[5]['prediction'].upper()}"}
    moved = [{"context": "a note", **dict(reversed(row.items()))} for row in reversed(back)]
    for file in (save(back), save(moved, "back.csv", ";", "cp1252")):
        assert desk.read(file) == (2, 0, 0)
        assert desk.read("back.xlsx") == (0, 0, 0)
        for _, entry in desk.log.entries():
            row = rows[TEXTS.index(entry.messages[1]["content"])]
            assert (entry.messages[0], entry.has_default_system) == (said("big", "system"), True)
            assert (entry.answer, entry.correction) == (said(row["prediction"]), said(other(row)))
        desk.log.database.path.unlink()

    back[5] = back[5] | {"body": "a text of my own"}
    result = desk.review("--read", save(back))
    assert (result["corrected"], result["notices"][0][:29]) == (2, "Line 7: its text has changed,")
    assert desk.review("--read", "out.xlsx")["notices"][0].startswith("Line 2, 3: it is untouched")

    back[2] = back[2] | {"prediction": other(rows[2])}
    back = filled(back, "body", correction={"a text of my own": "tool"})
    _, damaged, unknown = desk.refusal(save(back, "back.csv", ";", "cp1252")).splitlines()
    assert damaged.startswith("back.csv:5: Its text has changed")
    assert unknown.startswith("back.csv:8: Its text is not one that the release was asked")

    desk.bench.recipe(name="other")
    shutil.copytree(desk.home.releases / "tiny", desk.home.releases / "other", symlinks=True)
    error = desk.review("--read", "back.xlsx", recipe="other", code=2)["error"]
    assert "what the recipe tiny answered" in error

    sheet = desk.sheet("--from", "out.xlsx", "--rows", 1)
    least = min((row for row in rows if row["confidence"]), key=lambda row: row["confidence"])
    assert [(row["text"], row["answer"]) for row in sheet] == [(least["body"], least["prediction"])]


def test_without_a_note_predict_works_and_a_correction_column_is_needed(desk):
    desk.home.traffic.mkdir(exist_ok=True)
    (desk.home.traffic / "tiny").mkdir()
    (desk.home.traffic / "tiny" / "predicted").write_text("in the way")
    rows = predicted()
    assert "new column named correction" in desk.refusal("out.xlsx")
    back = filled(
        rows, "body", correction={"old goat": other(rows[5])}, right_or_wrong={"007": "y"}
    )
    assert "give it here too" in desk.refusal(save(back))
    assert desk.read("back.xlsx", "--input", "body") == (1, 1, 0)
    assert desk.verdicts() == {"old goat": other(rows[5]), "007": True}


def test_free_text_keeps_its_rejected_answer_and_the_inputs_own_column_is_no_feedback(desk):
    desk.hold_to(max_new_tokens=4)
    Path("in.csv").write_text("prompt,correction\nred plum,\nold saw,theirs\nwet goat,\n")
    rows = workbook_rows(xtrain_dagster.predict("tiny", "in.csv", "out.xlsx").output)
    rows[0]["correction"], rows[2]["prediction"] = "A plum.", "A goat."
    assert desk.read(save(rows)) == (2, 0, 0)
    answers = {each.correction["content"]: each.answer for _, each in desk.log.entries()}
    assert answers == {"A plum.": said(rows[0]["prediction"]), "A goat.": None}


LABELS, SENTENCES = [*"cabcab"], [f"It is {each}." for each in "cabfed"]


@pytest.mark.parametrize(
    ("answers", "column", "cells", "cause"),
    [
        (LABELS, "prompt", [*"pqrstu"], "Its confidence is not"),
        (LABELS, "prediction", sorted(LABELS), "have only changed rows"),
        (SENTENCES, "prompt", [*"tsrqp", None], "have only changed rows"),
        (LABELS, "prediction", [*"abccab"], None),
    ],
)
def test_a_column_that_moved_alone_is_no_feedback(desk, answers, column, cells, cause):
    desk.hold_to(labels=("a", "b", "c") if answers is LABELS else ())
    rows, noted = [], []
    for n, (text, answer) in enumerate(zip("utsrqp", answers, strict=True)):
        sure = 0.4312 + n / 10 if answers is LABELS else None
        shown = sure and f"{sure:.0%}"
        rows.append({"prompt": text, "prediction": answer, "confidence": shown, "release": 1})
        hashes = (fingerprint(text),) * 2
        noted.append(notes.NotedRow(*hashes, 0, 0, sure or math.nan, *imprint_of(answer)))
    heading = notes.NoteHeading.of(1, None, ["prompt"])
    notes.PredictionNotes(desk.home, "tiny").write("a", heading, noted)
    back = save([row | {column: cell} for row, cell in zip(rows, cells, strict=True)], "back.csv")
    assert cause in desk.refusal(back) if cause else desk.read(back) == (3, 0, 0)


def counted(row):
    return {"prompt": "red " * row["count"] + row["noun"], "completion": row.get("topic")}


CHAT = [said("red", "user"), said("old"), said("=plum", "user")]


@pytest.mark.parametrize(
    ("name", "content", "trained", "asked"),
    [
        ("in.jsonl", json.dumps({"messages": CHAT}), {}, CHAT),
        ("in.jsonl", '{"count": 2, "noun": "saw"}', {"transform": counted}, ["red red saw"]),
        ("in.csv", "17,old saw\n", {"columns": {"input": "1", "output": "2"}}, ["old saw"]),
        ("in.csv", "id,error\n1,old saw\n", {"columns": {"input": "error"}}, ["old saw"]),
    ],
)
def test_the_prompt_is_made_as_predict_made_it(desk, monkeypatch, name, content, trained, asked):
    for module in (run, prompts):
        monkeypatch.setattr(module, "trained_on", lambda *_: TrainedOn(**{"columns": {}} | trained))
    Path(name).write_text(content)
    with xtrain_dagster.predict("tiny", name, "out.csv").output.open(newline="") as file:
        (row,) = csv.DictReader(file)
    back = dict(reversed((row | {"prediction": other(row)}).items()))
    assert desk.read(save([back, dict.fromkeys(back) | {"release": 40}], "back.csv")) == (1, 0, 0)
    ((_, entry),) = desk.log.entries()
    assert [*entry.messages] == [each if asked is CHAT else said(each, "user") for each in asked]


@pytest.mark.parametrize(("limit", "most"), [("MOST_FILES", 2), ("MOST_BYTES", 1)])
def test_the_oldest_notes_go(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(notes, limit, most)
    kept = notes.PredictionNotes(notes.Home(tmp_path), "tiny")
    for release in range(1, 5):
        kept.write("a", notes.NoteHeading(release=release, input_column=None, columns=()), [])
    assert (len(kept.releases()), max(kept.releases())) == (most, 4)
