"""What a sheet holds, and that it comes back the same."""

import random
import shutil
from datetime import datetime
from pathlib import Path

import openpyxl

from tests.apps.review.desk import Desk, filled, said, save, with_shared_string, workbook_rows
from tests.product import TEST, TRAIN, gated_recipe
from tests.tiny import TOPICS, topic_rows, write_jsonl
from xtrain_dagster.stages.data.confirmed_labels import confirmed_rows, judged_rows
from xtrain_dagster.stages.data.excluded_hashes import ANY_ANSWER, lasting_id
from xtrain_dagster.stages.data.wording import fingerprint

LABELS = ("007", "1-2", "=sum", "-none", "true", "Rückgabe", "card_lost")
ASKED = {
    "=HYPERLINK(A1) please": "=sum",
    "@ann; two\nlines": "007",
    "Größe 日本語 🙂 łódź": "Rückgabe",
    "0042": "1-2",
    "-minus": "true",
    "nobody looks at this": "-none",
}


def test_a_sheet_has_unsure_and_varied_answers_and_none_that_is_known(desk):
    (desk.bench.data.parent / "out.txt").write_text(lasting_id(fingerprint("erase me"), ANY_ANSWER))
    gated_recipe(desk.bench, {"data.exclude": "out.txt"})
    desk.capture(("an earlier release's question", "tool", 0.1), release=7)
    desk.capture(("cut short", "tool", 0.1), is_whole=False)
    desk.capture(*((f"where is my order {n}23", "tool", 0.2) for n in range(30)))
    known = [TRAIN[0]["prompt"], TEST[0]["prompt"].upper(), "judged before", "erase me"]
    desk.capture(*((prompt, "tool", 0.1) for prompt in known))
    desk.capture(
        ("my new card has not come in the post", "tool", 0.3),
        ("My new card has not come in the post, Ann", "tool", 0.31),
        ("cancel the transfer", "fruit", 0.5),
        ("hello there", "fruit", 0.99),
    )
    desk.from_server("x", "judged before", "tool", rating=True)
    desk.from_server("y", "rated badly", "tool", rating=False)
    rows = desk.sheet()
    assert rows.pop(1)["text"].startswith("where is my order")
    assert rows.pop(1)["text"].lower().startswith("my new card has not come in the post")
    assert [row["text"] for row in rows] == [
        "rated badly",
        "cancel the transfer",
        "hello there",
        "an earlier release's question",
    ]
    desk.read(save(filled(rows, "text", right_or_wrong={"rated badly": "wrong"})))
    order, card = (row["confidence"] for row in desk.sheet("--rows", 2))
    assert (order, card in (0.3, 0.31)) == (0.2, True)  # Either twin stands for both.


def test_a_sheet_gives_the_same_feedback_however_it_is_saved(desk):
    desk.hold_to(labels=LABELS)
    desk.capture(*((prompt, label, 0.5) for prompt, label in ASKED.items()))
    rows = desk.sheet()
    book = openpyxl.load_workbook("review.xlsx")
    assert {cell.data_type for cell in book.active["A"] + book.active["B"]} == {"s"}
    assert {cell.value for cell in book["choices"]["E"]} == {*LABELS}
    drop_downs = {each.formula1 for each in book.active.data_validations.dataValidation}
    assert (book.active.freeze_panes, "choices!$E$1:$E$7" in drop_downs) == ("A2", True)
    shutil.rmtree(desk.home.traffic)  # The captures have expired.

    formula, lines, foreign, number, minus, _ = ASKED
    marks = {foreign: " Right", minus: "wrong"}
    rows = filled(rows, "text", correction={formula: "Card Lost "}, right_or_wrong=marks)
    edits = {lines: "=sum", number: "true"}
    rows = [row | {"answer": edits.get(row["text"], row["answer"])} for row in rows]
    excel = {"0042": 42, "true": True, "007": 7, "1-2": datetime(2027, 1, 2)}
    converted = [{name: excel.get(cell, cell) for name, cell in row.items()} for row in rows]
    moved = [{"notes": "seen", **dict(reversed(row.items()))} for row in reversed(rows)]
    files = [
        save(rows, "semicolons.csv", ";", "cp1252"),
        save(moved, "unicode.txt", "\t", "utf-16"),
        save(converted, "converted.csv", above=[["Review"], []]),
        save(converted),
    ]
    expected = {formula: "card_lost", lines: "=sum", foreign: True, number: "true", minus: False}
    for file in files:
        assert (desk.read(file), desk.verdicts()) == ((3, 1, 1), expected), file
        assert desk.read(files[0]) == (0, 0, 0)
        shutil.rmtree(desk.home.traffic)


def test_chats_tools_and_long_texts_come_back_whole(desk):
    desk.hold_to(system_prompt="Be brief.")
    tools = ({"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}},)

    def call(city):
        function = {"name": "find", "arguments": {"city": city}}
        return said("") | {"tool_calls": [{"type": "function", "function": function}]}

    chat = (said("Be brief.", "system"), said("a\r\nb", "user"), call("Rome"), said("9", "tool"))
    long = "=" + random.Random(0).randbytes(30_000).hex()
    desk.capture((chat, call("Oslo")), tools=tools)
    desk.capture((long, "- one\n- two"))
    desk.review()
    book = openpyxl.load_workbook("review.xlsx")
    for text, answer, _, _, mark, *_ in book.active.iter_rows(min_row=2):
        assert "Be brief" not in text.value
        answer.value, mark.value = answer.value.replace("Oslo", "Bern"), "right"
    book.save("review.xlsx")
    assert desk.read("review.xlsx") == (1, 1, 0)
    first, second = desk.log.latest("c1"), desk.log.latest("c2")
    assert (first.messages, first.tools, first.has_default_system) == (chat, tools, True)
    assert (first.answer, first.correction) == (call("Oslo"), call("Bern"))
    assert (second.messages[0]["content"], second.answer) == (long, said("- one\n- two"))


def test_free_text_is_feedback_only_as_a_person_meant_it(desk):
    desk.hold_to()
    desk.capture(("write f", "def f():\nreturn 1"), ("Иван потерял карту", "x\x1b _x000D_"))
    desk.capture(("- when is it due", "2024-01-02"))
    due, code, log = sorted(desk.sheet(), key=lambda row: row["text"])
    log["answer"], right = "stored", {"right or wrong": "right"}
    back = save([code | right | {"answer": "def f():\n    return 1"}, log])
    assert desk.read(with_shared_string(back, "stored", "x_x001b_ _x005F_x000D_")) == (1, 0, 0)
    assert desk.verdicts() == {"write f": "def f():\n    return 1"}
    assert "earlier verdict on it stands" in desk.review("--read", "review.xlsx")["notices"][0]

    rewritten = [log | {"text": "Клиент хочет кредит"}, due | right | {"text": "something else"}]
    assert desk.refusal(save(rewritten)).count("Its text is not that of its review id") == 2
    swapped = due | {"answer": "2024-02-01"}
    assert "nobody can tell" in desk.refusal(save([swapped | right], "back.csv"))
    assert "as on line 2" in desk.review("--output", save([swapped], "back.csv"), code=2)["error"]

    back = save([due | {"correction": "Ask at the café."}], "back.csv", ";", "mac_roman")
    notice = desk.review("--read", back)["notices"][0]
    assert "its encoding is a guess" in notice
    assert repr(desk.verdicts()[due["text"]].split()[-1]) in notice


def test_each_bad_cell_is_named_and_nothing_is_kept(desk):
    prompts = ["first thing", "second item", "third one", "fourth query", "fifth case", "good row"]
    desk.capture(*((prompt, "tool", n / 10) for n, prompt in enumerate(prompts, 1)))
    rows = sorted(desk.sheet(), key=lambda row: row["confidence"])
    changes = [
        {"correction": "friut"},
        {"right or wrong": "maybe"},
        {"correction": "fruit", "right or wrong": "right"},
        {"correction": "fruit", "text": prompts[0]},
        {"correction": "fruit", "review id": rows[4]["review id"][:-9]},
        {"correction": "fruit"},
    ]
    problems = desk.refusal(save([*map(dict.__or__, rows, changes)])).splitlines()[1:]
    causes = ["nearest is 'fruit'", "no mark", "marked right", "were sorted", "id is damaged"]
    for line, (problem, cause) in enumerate(zip(problems, causes, strict=True), 2):
        assert problem.startswith(f"back.xlsx:{line}: ")
        assert cause in problem
    desk.bench.recipe(name="other")
    error = desk.review("--read", "review.xlsx", recipe="other", code=2)["error"]
    assert "from a review of tiny" in error


def test_unread_work_is_not_overwritten_and_an_old_sheet_overturns_nothing(desk):
    assert desk.review()["output"] is None
    desk.capture(("some question", "tool", 0.5), ("another matter", "tool", 0.6))
    rows = filled(desk.sheet(), "text", correction={"some question": "fruit"})
    save(rows, "review.xlsx")
    assert "First run" in desk.review(code=2)["error"]
    assert "does not train on its feedback" in desk.review("--read", "review.xlsx")["notices"][0]
    assert [row["text"] for row in desk.sheet()] == ["another matter"]
    desk.from_server("c1", "some question", "tool", correction=said("animal"))
    assert desk.review("--read", save(rows))["outdated"] == 1
    assert desk.verdicts() == {"some question": "animal"}
    desk.read("back.xlsx", "--overrule")
    assert desk.verdicts() == {"some question": "fruit"}

    Path("mine.csv").write_text("a,b\n1,2\n")
    save([row | {"notes": "ask Ann"} for row in workbook_rows("review.xlsx")], "review.xlsx")
    for output, cause in (
        ("mine.csv", "somebody's work"),
        ("review.xlsx", "'notes'"),
        ("recipes/data/review.csv", "read as data"),
    ):
        assert cause in desk.review("--output", output, code=2)["error"]


def test_texts_are_redacted_by_todays_recipe(desk):
    desk.hold_to()
    desk.capture(("write to ann@example.com", "done"))
    rows = filled(desk.sheet(), "answer", correction={"done": "sent to bob@example.com"})
    gated_recipe(desk.bench, {"data.redact": True})
    desk.read(save(rows))
    assert desk.verdicts() == {"write to [EMAIL]": "sent to [EMAIL]"}


def test_a_suspect_is_reviewed_before_there_is_a_release(bench, capsys):
    rows = topic_rows(90)
    truth, prompt = rows[4]["completion"], rows[4]["prompt"]
    rows[4]["completion"] = "tool" if truth != "tool" else "fruit"
    write_jsonl(bench.data / "rows.jsonl", [row | {"system": "big"} for row in rows])
    bench.build("dataset_shards", {"data.labels": "auto"})
    desk = Desk(bench, capsys)
    first, *_ = sheet = desk.sheet()
    assert [first[name] for name in ("text", "likelier label", "found in")] == [
        prompt,
        truth,
        "rows.jsonl:5",
    ]
    third = next(label for label in TOPICS if label not in (truth, first["answer"]))
    assert desk.read(save(filled(sheet, "text", correction={prompt: third}))) == (1, 0, 0)
    ((_, entry),) = desk.log.entries()
    assert (entry.id, entry.answer) == (f"row-{entry.row}", said(rows[4]["completion"]))
    result = desk.review()
    assert (result["rows"], [*result["left_out"].values()]) == (len(sheet) - 1, [1])

    # The correction outlasts a new system prompt, and is a suspect in its turn.
    write_jsonl(bench.data / "rows.jsonl", [row | {"system": "warm"} for row in rows])
    bench.build("dataset_shards", {"data.labels": "auto", "data.mix": [{"source": "feedback"}]})
    (again,) = (row for row in desk.sheet() if row["text"] == prompt)
    assert (again["answer"], again["found in"]) == (third, "data.mix[0]:feedback:1")
    assert desk.read(save([again | {"right or wrong": "right"}])) == (0, 1, 0)
    assert len(confirmed_rows(desk.home, "tiny")) == 1
    assert desk.read(save([again | {"correction": first["answer"]}])) == (1, 0, 0)
    assert entry.row not in judged_rows(desk.home, "tiny")
