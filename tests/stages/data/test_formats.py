import hashlib
import json

import pytest

from tests.stages.data.rig import assistant, parse, qa, read, row_of, said, system, texts, user

TURNS = [system("Be brief."), user("Hi?"), assistant("Hello.")]
TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def shared(speaker, value):
    return {"from": speaker, "value": value}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {" Messages ": [{"Role": t["role"].upper(), "Content": t["content"]} for t in TURNS]},
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS]},
        {"messages": json.dumps(TURNS)},
        {"messages": str(TURNS)},
        {"messages": TURNS, "prompt": "loses", "completion": "to messages"},
        {"messages": [*TURNS, user("unanswered")]},
        TURNS,
        {"system": "Be brief.", "conversations": [shared("Human", "Hi?"), shared("bot", "Hello.")]},
        {
            "system": "Be brief.",
            "conversations": [shared("user", "Hi?"), shared("model", "Hello.")],
        },
        {"system": "Be brief.", "instruction": "Hi?", "input": "", "output": "Hello."},
        {"system": "Be brief.", "instruction": "Hi?", "context": None, "response": "Hello."},
        {"system_prompt": " Be brief.\n", "input_text": "Hi? ", "output_text": "\tHello."},
        {"System": "Be brief.", "PROMPT": "Hi?", "completion ": "Hello."},
        {"prompt": TURNS[:2], "completion": TURNS[2:]},
        {"system": "Be brief.", "question": "Hi?", "answer": "Hello."},
    ],
)
def test_every_form_of_a_conversation_is_the_same_row(record):
    row = row_of(record)
    assert list(row.messages) == TURNS
    # Exclusion lists and releases hold these ids, so how they are made must never change.
    content = json.dumps({"kind": "conversation", "messages": TURNS}, separators=(",", ":"))
    assert row.id == hashlib.sha256(content.encode()).hexdigest()[:32]


def test_an_instruction_has_its_history_before_it_and_its_input_after():
    record = {"instruction": "Sum", "input": "1 2", "output": "3", "history": [["Hi", "Yes?"]]}
    assert said(row_of(record)) == ("Hi", "Yes?", "Sum\n\n1 2", "3")


def test_the_system_prompt_form_has_a_default_and_the_recipe_replaces_it():
    record = {"system_prompt": " ", "input_text": "a", "output_text": "b"}
    assert said(row_of(record))[0] == "You are a helpful assistant."
    assert said(row_of(record, system_prompt="Ours."))[0] == "Ours."
    assert said(row_of({"messages": TURNS}, system_prompt="Ours."))[0] == "Be brief."


def test_answers_of_any_type_are_the_text_that_was_typed():
    typed = ["0", "1.50", "1e3", "12345678901234567890", "true", "false", '{"a": [1]}']
    lines = [f'{{"prompt": "q", "completion": {value}}}' for value in typed]
    assert texts(read("\n".join(lines).encode(), "a.jsonl")) == [("q", value) for value in typed]


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a": 1}', json.dumps('{"a":1}')])
def test_tool_calls_are_one_row_however_their_arguments_are_encoded(arguments):
    function = {"name": "add", "arguments": arguments}
    result = {"role": "tool", "content": "2"}
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    openai = {
        "messages": [user("Add."), calling, result, assistant("2.")],
        "tools": [{"type": "function", "function": TOOL}],
    }
    turns = [("human", "Add."), ("function_call", json.dumps(function)), ("observation", "2")]
    sharegpt = {
        "conversations": [shared(*each) for each in [*turns, ("gpt", "2.")]],
        "tools": json.dumps([TOOL]),
    }
    assert row_of(openai) == row_of(sharegpt)
    assert row_of(openai).messages[1] == assistant("", tool_calls=[CALL])


def test_weight_and_reasoning_are_kept():
    turns = [user("a"), assistant("b", weight=0), user("c"), assistant("d", reasoning_content="e")]
    assert list(row_of({"messages": turns}).messages) == turns


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "What is red?", "chosen": "A rose.", "rejected": "A lawn."},
        {"question": "What is red?", "output": ["A rose.", "A lawn.", "A cloud."]},
        {"chosen": "What is red? A rose.", "rejected": "What is red? A lawn."},
        {
            "prompt": "What is red?",
            "chosen": "What is red? A rose.",
            "rejected": "What is red? A lawn.",
        },
        {
            "chosen": "\n\nHuman: What is red?\n\nAssistant: A rose.",
            "rejected": "\n\nHuman: What is red?\n\nAssistant: A lawn.",
        },
        {
            "input": {"messages": [user("What is red?")]},
            "preferred_output": [assistant("A rose.")],
            "non_preferred_output": [assistant("A lawn.")],
        },
        *(
            prompt
            | {
                "chosen": cell([*opening, assistant("A rose.")]),
                "rejected": cell([*opening, assistant("A lawn.")]),
            }
            for cell in (list, json.dumps, str)
            for prompt, opening in (
                ({"prompt": [user("What is red?")]}, []),
                ({"prompt": "What is red?"}, [user("What is red?")]),
                ({}, [user("What is red?")]),
            )
        ),
    ],
)
def test_every_form_of_a_preference_is_the_same_pair(record):
    row = row_of(record, "preference")
    assert row.messages == (user("What is red?"),)
    assert (row.chosen, row.rejected) == ((assistant("A rose."),), (assistant("A lawn."),))


def test_replies_that_happen_to_begin_with_a_short_prompt_keep_it():
    row = row_of({"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi you"}, "preference")
    assert row.chosen == (assistant("Hi there"),)


def test_a_reply_that_is_a_json_list_stays_text():
    reply = '[{"role": "manager", "name": "A"}]'
    assert said(row_of(qa("Who?", reply))) == ("Who?", reply)


def test_feedback_is_a_labelled_reply_and_a_pair_gives_two():
    good, bad = (row_of(qa("q", a, label=on), "feedback") for a, on in (("y", "TRUE"), ("n", 0)))
    assert (good.label, bad.label, good.chosen) == (True, False, (assistant("y"),))
    pair = parse({"prompt": "q", "chosen": "y", "rejected": "n"}, "feedback")
    assert [each.id for each in pair] == [good.id, bad.id]


def test_a_conversations_last_reply_is_a_prompts_reference_answer():
    row = row_of({"messages": TURNS}, "prompt")
    assert (list(row.messages), row.text) == (TURNS[:2], "Hello.")


def test_the_method_picks_among_the_kinds_that_a_row_fits():
    record = qa("q", "a", chosen="y", rejected="n", label=True, text="t")
    for kind in ("conversation", "preference", "feedback", "prompt", "text"):
        assert row_of(record, kind).kind == kind


def test_mapped_columns_hide_those_with_the_usual_names():
    record = {"Text": "hi", "prompt": "no", "output": "no", "Intent Name": "greet"}
    columns = {"prompt": "text", "output": "intent name"}
    assert said(row_of(record, columns=columns)) == ("hi", "greet")


IMAGE = [{"type": "text", "text": "This?"}, {"type": "image_url", "image_url": {"url": "x"}}]


@pytest.mark.parametrize(
    ("record", "reason", "detail"),
    [
        ({"messages": [user("a"), user("b"), assistant("c")]}, "invalid", "both the user's"),
        ({"conversations": [shared("narrator", "a")]}, "invalid", "unknown role 'narrator'"),
        ({"messages": [user(IMAGE), assistant("A cat.")]}, "invalid", "image"),
        (qa("Hear this", "ok", audio={"path": "a.wav"}), "invalid", "audio"),
        ({"prompt": "q", "chosen": "y", "rejected": "n"}, "invalid", "preference data, not conv"),
        ({"title": "a"}, "invalid", "no row format has its columns: title"),
        ({"prompt": "a", "Prompt": "b", "output": "c"}, "invalid", "two columns named prompt"),
        (qa("q", "\ud83d"), "invalid", "damaged"),
        (7, "invalid", "not an object"),
        (qa("q", " "), "empty", "assistant's turn is empty"),
        (qa(None, "a"), "empty", "user's turn is empty"),
        ({"system_prompt": "s", "input_text": "a"}, "empty", "assistant's turn is empty"),
        ({"messages": [user("a"), assistant("b", weight=0)]}, "empty", "no reply to learn from"),
    ],
)
def test_a_row_that_cannot_be_trained_on_says_why(record, reason, detail):
    (parsed,) = parse(record)
    assert (parsed.reason, parsed.row) == (reason, None)
    assert detail in parsed.detail
