"""`data.redact` in the data stages."""

import json

import pytest

from tests.planted import CARD, EMAIL, IBAN, PHONE, found_in
from tests.stages.data.rig import Shards, assistant, prose, qa, refusal, system, user
from tests.teacher import endpoint, prompt_of
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.cli.purge_unredacted import purge_home
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.unredacted.note import note_redaction
from xtrain_dagster.recipe.redact import KINDS
from xtrain_dagster.stages.data.eval_sets.items import turn_items
from xtrain_dagster.stages.data.eval_sets.redacted import redacted_items
from xtrain_dagster.stages.data.excluded_hashes import lasting_id
from xtrain_dagster.stages.data.ingest import read_now
from xtrain_dagster.stages.data.parse import ParseRules, parse_record
from xtrain_dagster.stages.data.readers.documents.passages import split_passages
from xtrain_dagster.stages.data.readers.record import Passage
from xtrain_dagster.stages.data.redacting.passages import uncut
from xtrain_dagster.stages.data.redacting.rows import RowRedactor
from xtrain_dagster.stages.data.rows_file import read_parsed

ON = {"data.redact": True}
REDACTOR = Redactor(Redaction(kinds=KINDS))
ROWS = topic_rows(30)


def redacted(record, kind="conversation", **rules):
    rows, changes = RowRedactor(REDACTOR, ParseRules(kind=kind, **rules), False).parse(
        [(1, record)]
    )
    return rows, sum(sum(each.counts.values()) for each in changes)


def source_rows(bench, changes=ON):
    return bench.build("source_rows", changes)["source_rows"]


CALL = {"type": "function", "function": {"name": "send", "arguments": {"to": EMAIL}}}
TOOL = {"type": "function", "function": {"name": "send", "description": f"As {EMAIL}"}}
CHAT = [
    system(f"The customer is {EMAIL}"),
    user(f"I am {EMAIL}"),
    assistant("", tool_calls=[CALL], reasoning_content=f"So {EMAIL}"),
    {"role": "tool", "content": json.dumps({"sent": f"to\n{EMAIL}"})},
    assistant(f"Sent to {EMAIL}"),
]
PAIR = {"prompt": f"I am {EMAIL}", "chosen": f"Hello {EMAIL}", "rejected": f"Go, {EMAIL}"}


@pytest.mark.parametrize(
    ("kind", "record", "count"),
    [
        ("conversation", {"messages": CHAT, "tools": [TOOL]}, 7),
        ("preference", PAIR, 3),
        ("feedback", PAIR, 3),
        ("feedback", qa(f"I am {EMAIL}", f"Hello {EMAIL}", label=False), 2),
        ("prompt", {"prompt": f"I am {EMAIL}", "answer": f"It is {EMAIL}"}, 2),
        ("text", {"text": f"Write to {EMAIL}."}, 1),
    ],
)
def test_each_value_in_each_kind_of_row_is_replaced_and_counted_once(kind, record, count):
    rows, counted = redacted(record, kind)
    assert counted == count
    clean = json.loads(json.dumps(record).replace(EMAIL, "[EMAIL]"))
    assert [each.row for each in rows] == [e.row for e in parse_record(1, clean, ParseRules(kind))]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": f"the customer who has the card {CARD}", "content": "Hello"}]},
        {f"his card number is {CARD}": "a file without a header"},
        qa("Hello", "Hi", **{EMAIL: "a column"}),
    ],
)
def test_the_cause_of_a_drop_holds_not_even_the_start_of_a_value(record):
    (plain,), (row,) = parse_record(1, record, ParseRules("conversation")), redacted(record)[0]
    assert CARD[:9] in plain.detail or EMAIL in plain.detail
    assert CARD[:4] not in row.detail
    assert EMAIL not in row.detail


def test_a_value_that_a_later_turn_names_goes_from_the_row_and_from_each_of_its_items():
    turns = [user("536228145"), assistant("What is that?"), user("My SSN is 536228145")]
    record = {"messages": [*turns, assistant("Yes, 536228145 is on file.")]}
    (row,), count = redacted(record)
    (plain,) = parse_record(1, record, ParseRules("conversation"))
    items = redacted_items([*turn_items("suite", plain.as_row(), None)], REDACTOR)
    assert (count, "536228145" in row.row) == (3, False)
    assert [item.messages[0]["content"] for item in items] == ["[SSN]", "[SSN]"]


def test_a_suites_error_holds_not_even_the_start_of_a_value(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"Please refund {CARD} now,fruit\nHello,tool\n")
    with pytest.raises(UsageError, match=r"columns: Please refund \[CARD\] now"):
        read_parsed(path, redactor=REDACTOR)


def test_a_pair_that_differs_only_in_a_value_is_dropped():
    pair = {"prompt": "Who?", "chosen": f"Ask {EMAIL}", "rejected": "Ask ann@mail.org"}
    for kind in ("preference", "feedback"):
        assert [each.reason for each in redacted(pair, kind)[0]] == ["invalid"]


def test_a_value_across_the_cut_between_two_passages_is_whole_in_one():
    passages = split_passages(" ".join(f"item{n} {CARD} or {IBAN}" for n in range(120)))
    assert sum(each.count(CARD) + each.count(IBAN) for each in passages) < 240
    records = enumerate((Passage(each, None) for each in passages), 1)
    texts = [passage.text for _, passage in uncut(records, REDACTOR)]
    assert sum(each.count(CARD) + each.count(IBAN) for each in texts) == 240
    assert " ".join(texts) == " ".join(passages)


def test_counts_are_exact_from_the_cache_and_in_a_sample_and_equal_rows_are_duplicates(bench):
    rows = [qa(f"I am user{n}@mail.org, with the card {CARD}", "ok") for n in range(5)]
    write_jsonl(bench.data / "a.jsonl", [*ROWS, *rows])
    assert Shards(bench, ON).metrics["dropped"] == {"exact_duplicate": 4}
    write_jsonl(bench.data / "b.jsonl", [qa(f"Call {PHONE}", "ok")])
    result = source_rows(bench)
    counts = dict.fromkeys(KINDS, 0) | {"email": 5, "card": 5, "phone": 1}
    assert result.output.metrics["replaced"] == counts
    notice = "data.redact replaced 11 values (5 [EMAIL], 1 [PHONE], 5 [CARD]) in the rows"
    assert notice in " ".join(result.output.notices)
    assert "PHONE" in (result.path / "summary.md").read_text()
    sample = source_rows(bench, ON | {"data.max_samples": 18})
    stored = b"".join(path.read_bytes() for path in sample.path.glob("*.arrow"))
    assert 0 < sample.output.metrics["replaced"]["card"] == stored.count(b"[CARD]") < 5
    fewer = source_rows(bench, {"data.redact.kinds": ["phone"]})
    assert fewer.output.metrics["replaced"] == {"phone": 1}


@pytest.mark.parametrize("entry", ["plain id", "redacted id", "lasting id", "name"])
def test_an_exclusion_holds_with_redaction_on_and_then_off(bench, entry):
    # With a fixed question, only an id tells the row from the others.
    is_fixed = entry != "lasting id"
    rows = [
        {"messages": [system(f"Ticket {n}"), user("Sort it"), assistant("ok")], "who": f"{n}@a.org"}
        for n in range(15)
    ]
    turns = [system(f"From {PHONE}"), user("Sort it" if is_fixed else f"I am {EMAIL}")]
    record = {"messages": [*turns, assistant("secret")], "who": EMAIL}
    write_jsonl(bench.data / "a.jsonl", [*rows, record])
    (plain,) = parse_record(1, record, ParseRules("conversation"))
    entries = {
        "plain id": plain.id,
        "redacted id": redacted(record)[0][0].id,
        "lasting id": lasting_id(plain.prompt, plain.answer),
        "name": EMAIL,
    }
    (bench.data.parent / "out.txt").write_text(entries[entry])
    changes = {"data.exclude": "out.txt", "data.id_column": "who"}
    assert source_rows(bench, changes | ON).output.metrics["dropped"] == {"excluded": 1}
    assert found_in(bench.folder / "home", [EMAIL, PHONE, "0@a.org", "secret"]) == {}
    assert source_rows(bench, changes).output.metrics["dropped"] == {"excluded": 1}


def test_a_transform_gets_the_values_and_its_error_does_not_quote_them(bench):
    answer = "str(len(row['prompt']) + int(row.get('n', 0)))"
    code = f"def change(row):\n    return row | dict(completion={answer})\n"
    write_jsonl(bench.data / "a.jsonl", [*ROWS, qa(EMAIL, "")])
    (bench.data.parent / "mine.py").write_text(code)
    changes = ON | {"data.transform": "mine:change"}
    assert ("[EMAIL]", str(len(EMAIL))) in Shards(bench, changes).said
    write_jsonl(bench.data / "b.jsonl", [qa("Hello", "", n=EMAIL)])
    assert "b.jsonl:1: data.transform raised ValueError" in (error := refusal(bench, changes))
    assert error.endswith("'[EMAIL]'")


SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^[a-z0-9.@-]+$"}}}


@pytest.mark.parametrize(
    ("changes", "answer", "words"),
    [
        ({"data.labels": "auto"}, "desk{}@mail.org", "would break data.labels"),
        ({"data.answer_schema": SCHEMA}, '{{"to": "desk{}@mail.org"}}', "data.answer_schema"),
        ({}, '{{"to": "desk{}@mail.org"}}', "30 of the 30 answers would be mostly placeholders"),
    ],
)
def test_answers_that_redaction_would_ruin_stop_the_run(bench, changes, answer, words):
    write_jsonl(bench.data / "a.jsonl", [qa(f"Row {n}", answer.format(n % 3)) for n in range(30)])
    error = refusal(bench, ON | changes, "source_rows")
    assert words in error
    assert "a.jsonl:" in error
    assert "data.redact.kinds" in error
    assert "@mail.org" not in error


def test_answers_that_only_hold_a_placeholder_are_told_of(bench):
    write_jsonl(bench.data / "a.jsonl", [*ROWS, qa("Help", f"Please write to {EMAIL} today")])
    notice = "1 of the 31 answers hold a placeholder, such as at a.jsonl:31"
    assert notice in " ".join(source_rows(bench).output.notices)


def test_a_listed_label_that_is_such_a_value_is_refused(bench):
    error = refusal(bench, ON | {"data.labels": ["fruit", "tool", EMAIL]}, "source_rows")
    assert error.startswith("data.labels[2]: data.redact would make it '[EMAIL]'")


def test_a_document_and_its_title_reach_the_teacher_redacted(bench):
    bench.data.mkdir(parents=True)
    text = (
        f"# Notes of {EMAIL}\n\nThe {prose(1, 30)}. Ann keeps the lighthouse, and pays by {CARD}."
    )
    (bench.data / "a.md").write_text(text)
    pairs = [{"question": f"Who keeps the lighthouse of {PHONE}?", "answer": "Ann"}]
    with endpoint(lambda _: json.dumps({"pairs": pairs})) as server:
        changes = ON | {"data.generate": "questions", "teacher": server.section}
        replaced = source_rows(bench, changes).output.metrics["replaced"]
    assert (replaced["email"], replaced["card"]) == (1, 1)
    assert 'called \\"Notes of [EMAIL]' in json.dumps(server.requests)
    assert CARD not in json.dumps(server.requests)
    assert found_in(bench.folder / "home") == {}


def test_turning_it_off_pays_again_only_for_the_replies_that_were_redacted(bench):
    write_jsonl(bench.data / "a.jsonl", [{"prompt": f"Question {n}"} for n in range(4)])

    def answer(body):
        return f"{prompt_of(body)} is for {EMAIL if '2' in prompt_of(body) else 'us'}"

    with endpoint(answer) as server:
        changes = {"data.generate": "answers", "teacher": server.section}
        source_rows(bench, ON | changes)
        source_rows(bench, ON | changes | {"teacher.max_tokens": 99})
        assert (len(server.requests), found_in(bench.folder / "home")) == (4, {})
        plain = source_rows(bench, changes)
        assert found_in(plain.path)
        run = bench.invocation(ON | changes)
        purge_home(run.home, [run.file], dry_run=False)
        assert "are not counted" in " ".join(source_rows(bench, ON | changes).output.notices)
        assert found_in(source_rows(bench, changes).path)
    assert [*map(prompt_of, server.requests[4:])] == ["Question 2", "Question 2"]


@pytest.mark.parametrize("was_on", [False, True])
def test_rows_that_a_command_parsed_while_it_was_off_are_told_of(bench, was_on):
    if was_on:
        assert note_redaction(bench.invocation(ON)) == []
    run = bench.invocation()
    read_now(run.file, run.home)
    assert "--purge-unredacted" in note_redaction(bench.invocation(ON))[0]


def test_a_value_in_the_system_prompt_is_told_of(bench):
    (notice,) = note_redaction(bench.invocation(ON | {"data.system_prompt": f"Name {EMAIL}"}))
    assert notice.startswith("data.redact replaced 1 value (1 [EMAIL]) in data.system_prompt.")
