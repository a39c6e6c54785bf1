"""A row gives the same question with its answer and without."""

import pytest

from xtrain_dagster.pipeline.predict.questions import Questions
from xtrain_dagster.pipeline.predict.stand_ins import NoColumnError
from xtrain_dagster.pipeline.predict.tested import PromptParts
from xtrain_dagster.pipeline.predict.trained import TrainedOn
from xtrain_dagster.stages.data.readers.tables import Faulty
from xtrain_dagster.stages.data.values import BadRowError

ASK, SECRET = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "secret"}


def asked(row, column=None, columns=None, **trained):
    return Questions(TrainedOn(columns or {}, **trained), column, ()).of(row)


def texts(row, **options):
    return [turn["content"] for turn in asked(row, **options).messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi"},
        {"Question": "hi", "answer": "secret"},
        {"instruction": "hi", "output": ""},
        {"query": "hi"},
        {"instructions": "hi"},
        {"text": "hi", "category": "secret"},
        {"prompt": "hi", "completion": "secret", "label": False},
        {"prompt": "hi", "chosen": "secret", "rejected": "other"},
        {"chosen": [ASK, SECRET], "rejected": [ASK, SECRET | {"content": "other"}]},
        {"messages": [ASK]},
        {"messages": [ASK, SECRET]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "secret"}]},
        {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]},
        {"custom_id": "1", "body": {"model": "m", "messages": [ASK]}},
        {"request": {"messages": [ASK]}, "response": {"choices": [{"message": SECRET}]}},
        {"request": {"messages": [ASK]}, "error": "timed out"},
    ],
)
def test_every_format_is_asked_without_its_answer(row):
    assert asked(row).messages == (ASK,)


def test_a_chat_is_asked_its_last_question():
    assert texts({"messages": [ASK, SECRET, ASK]}) == ["hi", "secret", "hi"]
    assert texts({"messages": [ASK, SECRET, ASK, SECRET]}) == ["hi", "secret", "hi"]


def test_a_system_column_counts_only_if_the_release_had_one():
    row, route = {"prompt": "hi", "System": "Own."}, {"system_prompt": "Route."}
    own = PromptParts(own_system_prompts=True)
    assert texts({"prompt": "hi"}, **route) == ["Route.", "hi"]
    assert texts(row, tested=own, **route) == ["Own.", "hi"]
    assert texts(row, columns={"system": "system"}, **route) == ["Own.", "hi"]
    assert texts(row, tested=PromptParts(), **route) == ["Route.", "hi"]
    assert texts(row, tested=own, column="prompt", **route) == ["Route.", "hi"]
    chat = {"messages": [{"role": "system", "content": "Own."}, ASK]}
    assert texts(chat, tested=PromptParts(), **route) == ["Own.", "hi"]
    with pytest.raises(BadRowError, match="whether its rows had System"):
        asked(row, **route)


def test_a_columns_name_brings_no_system_prompt():
    assert texts({"input_text": "hi"}) == ["hi"]
    assert texts({"input_text": "hi"}, system_prompt="Route.") == ["Route.", "hi"]


@pytest.mark.parametrize("column", [None, "body"])
@pytest.mark.parametrize("transform", [None, lambda row: {**row}])
def test_a_column_that_training_never_had_stays_out(column, transform):
    names = ("System", "Question", "Context", "Instructions", "History", "Tools", "Contents")
    row, options = dict.fromkeys(names, "x"), {"column": column, "transform": transform}
    assert texts(
        row | {"body": "hi"}, columns={"input": "body"}, tested=PromptParts(), **options
    ) == ["hi"]


@pytest.mark.parametrize(
    ("row", "columns", "tested"),
    [
        ({"body": "hi", "Question": "Q7"}, {"input": "body"}, PromptParts(some_joined=True)),
        ({"body": "hi", "Question": "Q7"}, {"input": "body"}, None),
        ({"prompt": "hi", "Context": "web"}, {}, PromptParts()),
        ({"prompt": "", "Context": "web"}, {}, PromptParts()),
        ({"text": "hi", "Context": "web"}, {}, PromptParts()),
        ({"prompt": "hi", "Question": "Q7"}, {}, PromptParts()),
    ],
)
def test_a_row_fails_where_it_is_unclear_which_columns_were_trained_on(row, columns, tested):
    with pytest.raises(BadRowError, match="does not tell whether its prompts held"):
        asked(row, columns=columns, tested=tested)


def test_two_columns_are_joined_as_in_the_test():
    some, every = PromptParts(some_joined=True), PromptParts(some_joined=True, all_joined=True)
    assert texts({"instruction": "a", "input": "b"}, tested=some) == ["a\n\nb"]
    assert texts({"question": "a", "context": "b"}, tested=every) == ["a\n\nb"]


def test_no_stray_column_takes_the_place_of_the_recipes():
    columns = {"input": "body"}
    assert (
        texts({"text": "hi"}, columns=columns)
        == texts({"id": 1, "prompt": "hi"}, columns=columns)
        == ["hi"]
    )
    with pytest.raises(NoColumnError, match="no column body"):
        asked({"Description": "hi", "Context": "web"}, columns=columns)


def test_columns_are_the_releases_unless_one_is_named():
    columns = {"prompt": "subject", "input": "body", "output": "text"}
    row = {"Subject": "a", "body": "b", "text": "secret", "note": "c", "context": "d"}
    assert texts(row, columns=columns) == ["a\n\nb"]
    assert texts(row, columns=columns, column="note") == texts(row, column="Note") == ["c"]
    with pytest.raises(NoColumnError):
        asked({"text": "secret"}, columns=columns)


@pytest.mark.parametrize(
    "answer",
    [
        lambda row: row["team"].strip(),
        lambda row: int(row.pop("team")),
        lambda row: {"a": "A", "b": "B"}[row["team"]],
        lambda row: ["a", "b"][row["team"]],
        lambda row: row.get("team").strip(),
        lambda row: {**row}["team"],
    ],
)
def test_a_transform_runs_though_the_answer_that_it_reads_is_missing(answer):
    def transform(row):
        return {"prompt": row["body"].upper(), "completion": answer(row)}

    row = {"body": "hi"}
    questions = Questions(TrainedOn({}, transform=transform), None, ("a", "b"))
    assert questions.of(row).messages == (ASK | {"content": "HI"},)
    assert (row, questions.made_up) == ({"body": "hi"}, {"team"})


def test_a_made_up_value_never_reaches_a_prompt():
    with pytest.raises(BadRowError, match="needs the column subject"):
        asked({"text": "hi"}, transform=lambda row: {"prompt": row["subject"] + row["text"]})


@pytest.mark.parametrize("answer", [{}, {"team": ""}])
@pytest.mark.parametrize("column", [None, "prompt"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda row: {"prompt": "Solve " + row["prompt"], "answer": row["team"].split("####")[1]},
        lambda row: {"prompt": "Solve " + row["prompt"], "answer": {"HW": "a"}[row["team"]]},
        lambda row: {"prompt": "Solve " + row["prompt"]} if row.get("team") == "HW" else None,
    ],
)
def test_no_row_skips_the_transform_for_want_of_its_answer(transform, column, answer):
    with pytest.raises(BadRowError, match="needs the column team"):
        asked({"prompt": "hi"} | answer, column, transform=transform)


def test_a_row_that_a_transform_drops_is_asked_as_it_is_written():
    question = asked({"prompt": "hi"}, transform=lambda row: None)
    assert (question.messages, question.is_untransformed) == ((ASK,), True)


def test_a_named_column_goes_through_the_transform():
    def transform(row):
        return row | {"body": row["body"].upper()}

    options = {"column": "note", "columns": {"input": "body"}, "transform": transform}
    assert texts({"note": "hi", "body": "other"}, **options) == ["HI"]


@pytest.mark.parametrize("name", ["prompt", "body"])
def test_a_named_column_gets_the_name_that_the_transform_asks_for(name):
    def transform(row):
        return {"completion": row["team"], "prompt": row[name].upper()}

    assert texts({"note": "hi", "body": "other"}, column="note", transform=transform) == ["HI"]


def test_a_cell_that_shows_an_error_counts_only_in_the_question():
    cell, columns = Faulty("#N/A", "B2 shows #N/A"), {"input": "body", "output": "team"}
    assert texts({"body": "hi", "team": cell, "other": cell}, columns=columns) == ["hi"]
    with pytest.raises(BadRowError, match="B2 shows"):
        asked({"body": cell}, columns=columns)
